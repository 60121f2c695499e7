"""The Decision Diffuser: a denoiser of plans, inverse models and the policy that plans."""
