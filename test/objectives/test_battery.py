"""What every loss must do."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.testing import assert_close

from rlkit import objectives
from rlkit.objectives import HardUpdate, LossModule, SoftUpdate
from rlkit.testing import check_loss
from rlkit.training import Learner

# The first two need batches with other entries, and the last two are bases.
APART = ("PPOLagrangianLoss", "DecisionDiffuserLoss", "OffPolicyLoss", "PolicyGradientLoss")
APART += ("QMixLoss",)  # Its rows are teams, so test_qmix.py repeats these checks for it.
APART += ("RecurrentLoss", "RNDLoss")  # They wrap a loss, and their own tests call check_loss.
NAMES = [name for name in objectives.__all__ if name.endswith("Loss") and name not in APART]


def leaves(td):
    return dict(td.items(include_nested=True, leaves_only=True))


def test_the_battery_covers_every_public_loss(make_case):
    assert set(NAMES) == set(make_case.names)
    assert all(issubclass(getattr(objectives, name), LossModule) for name in NAMES)


def test_the_public_check_passes(build):
    case = build()
    check_loss(case.loss, case.batch(12), updates=1, compile=False)


@pytest.mark.parametrize("name", ["SACLoss", "ClipPPOLoss"])
@pytest.mark.parametrize("options", [{"recurrent": True}, {"group": ("a",), "agents": (2,)}])
def test_the_public_check_takes_sequences_and_groups(name, options, make_case):
    case = make_case(name, **options)
    check_loss(case.loss, case.batch(3, 4), updates=1, compile=False)


def test_only_the_terms_carry_gradients_and_the_batch_is_left_alone(build):
    case = build()
    batch, state = case.batch(12).lock_(), {k: v.clone() for k, v in case.loss.state_dict().items()}
    before = leaves(batch.clone())
    out, gradients = case.run(batch)
    for key, value in out.items():
        assert value.requires_grad == key.startswith("loss")
        assert value.shape == ((12,) if key == "td_error" else ())
    assert ("td_error" in out) == (case.off_policy and case.loss.phase != "vae")
    assert all(gradient.any() for gradient in gradients)
    assert_close(leaves(batch), before, rtol=0, atol=0)
    assert_close(dict(case.loss.state_dict()), state, rtol=0, atol=0)


def test_renamed_and_nested_keys_change_nothing(build):
    plain, nested = build(), build(group=("team", "red"), suffix="_2")
    assert_close(nested.run(nested.batch(12)), plain.run(plain.batch(12)))


def test_a_time_dimension_changes_nothing(build):
    case = build()
    batch = case.batch(12)
    out, gradients = case.run(batch.reshape(3, 4).refine_names(None, "time"))
    if "td_error" in out:
        assert out["td_error"].shape == (3, 4)
        out["td_error"] = out["td_error"].flatten()
    assert_close((out, gradients), case.run(batch))


def test_a_group_of_agents_equals_as_many_rows(build):
    flat, team = build(), build(group=("agents",), agents=(4,))
    expected, expected_gradients = flat.run(flat.batch(16))
    if "td_error" in expected:
        expected["td_error"] = expected["td_error"].reshape(4, 4).mean(1)
    assert_close(team.run(team.batch(4)), (expected, expected_gradients))


def test_team_rewards_and_flags_hold_for_every_agent(off_policy, make_case):
    case = make_case(off_policy.name, group=("agents",), agents=(4,))
    batch = case.batch(4)
    for key in ("reward", "done", "terminated"):
        batch["next", key] = batch["next", "agents", key][:, 0]
        batch["next", "agents", key] = batch["next", key][:, None].expand(4, 4, 1)
    expected = case.run(batch)
    case.loss.set_keys(reward="reward")
    own = [("next", "agents", key) for key in ("reward", "done", "terminated")]
    assert_close(case.run(batch.exclude(*own)), expected)


@pytest.mark.parametrize("flag", ["mask", "active"])
def test_ignored_rows_count_for_nothing(build, flag, monkeypatch):
    """Whatever they hold, the result is that of the other rows alone."""
    flat = build()
    case = flat if flag == "mask" else build(group=("agents",), agents=(4,))
    batch, alone = case.batch(*((16,) if flag == "mask" else (4,))), flat.batch(16)[:10]
    valid = torch.arange(16) < 10
    monkeypatch.setattr(torch, "randn", lambda shape, **where: torch.full(shape, 0.3, **where))
    monkeypatch.setattr(torch, "rand", lambda n, **where: 0.3 * torch.ones(n, **where))
    for key in ("next", "reward"), ("advantage",), ("value_target",), ("action_log_prob",):
        stored = batch.get((*key[:-1], *case.key(key[-1])), None)
        if stored is not None:
            stored.view(16)[10:] = torch.nan
    batch[case.key(flag)] = valid if flag == "mask" else valid.reshape(4, 4, 1)
    (out, gradients), (expected, expected_gradients) = case.run(batch), flat.run(alone)
    if "td_error" in out:
        rows = expected["td_error"].split(1 if flag == "mask" else 4)
        means = torch.stack([row.mean() for row in rows])
        expected["td_error"] = torch.cat([means, torch.zeros(len(batch) - len(means))])
    assert_close((out, gradients), (expected, expected_gradients))


def test_double_precision(build):
    case = build()
    case.loss.double()
    out, gradients = case.run(case.batch(12))
    assert {value.dtype for value in (*out.values(), *gradients)} == {torch.float64}
    assert all(value.isfinite().all() for value in (*out.values(), *gradients))


@pytest.mark.parametrize("recurrent", [False, True])
def test_bfloat16_autocast_stays_close(build, recurrent):
    case = build(recurrent=recurrent)
    batch = case.batch(16, 4)
    with torch.autocast("cpu", torch.bfloat16):
        out, gradients = case.run(batch)
    expected, exact = case.run(batch)
    assert all(gradient.any() for gradient in gradients)
    assert (
        torch.cosine_similarity(
            *(torch.cat([g.flatten() for g in x]) for x in (gradients, exact)), 0
        )
        > 0.98
    )
    for key in (key for key in expected if key.startswith("loss")):
        assert_close(out[key], expected[key], atol=0.03, rtol=0.03)


def learner_of(case, updater=SoftUpdate, **options):
    loss = case.loss
    settings = {"tau": 0.3} if updater is SoftUpdate else {"period": 2}
    targets = updater(loss, **settings) if loss.target_pairs() else None
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2, eps=1e-3)
    return Learner(loss, optimizer, max_grad_norm=1.0, target_updater=targets, **options)


def test_state_dict_round_trip(build):
    case, other = build(), build(seed=5)
    batch = case.batch(12)
    case.schedule(0.5)
    learner_of(case).step(batch)
    other.loss.load_state_dict(case.loss.state_dict())
    assert (other.loss.updates, other.loss.phase) == (1, case.loss.phase)
    assert_close(other.run(batch), case.run(batch), rtol=0, atol=0)


def test_each_term_trains_only_its_own_network(build):
    """So one backward pass on their sum equals a pass for each network."""
    case = build()
    out = case.loss(case.batch(12))
    trained = {key: p for key, p in case.loss.named_parameters() if p.requires_grad}
    values = ["value_network"] if "QN" in case.name or "DiscreteCQL" in case.name else ["critics"]
    owners = {"loss_alpha": ["log_alpha"], "loss_alpha_prime": ["log_alpha_prime"]}
    owners |= {"loss_vae": ["vae"], "loss_actor": ["actor", "perturbation"]}
    owners |= {term: ["actor"] for term in ("loss_objective", "loss_entropy", "loss_bc")}
    owners |= dict.fromkeys(["loss", "loss_qvalue", "loss_cql"], values)
    owners |= {term: ["critic", "critics"] for term in ("loss_critic", "loss_value")}
    if case.name == "IQLLoss":
        owners["loss_value"] = ["value_network"]
    for term in (key for key in out.keys() if key.startswith("loss")):  # noqa: SIM118
        found = torch.autograd.grad(
            out[term], [*trained.values()], retain_graph=True, allow_unused=True
        )
        reached = {
            key for key, gradient in zip(trained, found, strict=True) if gradient is not None
        }
        assert reached == {key for key in trained if key.split(".")[0] in owners[term]}


def test_priority_weights_scale_the_value_term_alone(off_policy):
    batch = off_policy.batch(4)
    term = next(k for k in ("loss", "loss_qvalue", "loss_value") if k in off_policy.run(batch)[0])
    weights = torch.tensor([1.0, 0.5, 0.0, 2.0])
    plain, _ = off_policy.run(batch)
    each = [off_policy.run(batch.clone().set("mask", row))[0][term] for row in torch.eye(4).bool()]
    weighted, _ = off_policy.run(batch.set("priority_weight", weights))
    assert_close(weighted, {**plain, term: (torch.stack(each) * weights).mean()})
    with pytest.raises(ValueError, match=r"priority_weight.*\(4, 1\)"):
        off_policy.loss(batch.set("priority_weight", weights[:, None]))


def test_a_stored_discount_replaces_gamma(off_policy):
    batch = off_policy.batch(12)
    stored = off_policy.run(batch.clone().set(("next", "discount"), torch.full((12, 1), 0.25)))
    off_policy.loss.gamma = 0.25
    assert_close(stored, off_policy.run(batch))


def test_a_terminal_observation_is_never_used_but_a_truncated_one_is(off_policy):
    batch = off_policy.batch(32)
    expected, ended = off_policy.run(batch), batch["next", "terminated"][:, 0]
    batch["next", "observation"][ended] = torch.nan
    assert_close(off_policy.run(batch), expected)
    truncated = batch["next", "done"][:, 0] & ~ended
    batch["next", "observation"][truncated] += 1
    changed = off_policy.run(batch)[0]["td_error"] != expected[0]["td_error"]
    assert changed.any()
    assert not changed[~truncated].any()


def test_a_nan_reward_is_reported_and_changes_nothing(off_policy):
    learner, batch = learner_of(off_policy), off_policy.batch(8)
    before = learner.state_dict()["loss"]
    batch["next", "reward"][3] = torch.nan
    with pytest.raises(FloatingPointError, match="loss"):
        learner.step(batch)
    assert_close(learner.state_dict()["loss"], before, rtol=0, atol=0)


def test_a_missing_key_and_a_wrong_shape_are_named(build):
    case = build()
    batch, key = case.batch(4), ("advantage",) if case.on_policy else ("next", "reward")
    if case.name == "BCLoss" or case.loss.phase == "vae":
        key = ("action",)
    if case.name == "PQNLoss":
        key = ("value_target",)
    with pytest.raises(KeyError, match=rf"{key[-1]}.* is missing.*observation"):
        case.loss(batch.exclude(key))
    with pytest.raises(ValueError, match=rf"{key[-1]}.* has shape \(4,\)"):
        case.loss(batch.set(key, torch.zeros(4)))


@pytest.mark.parametrize("recurrent", [False, True])
def test_no_value_is_read_on_the_host(build, recurrent):
    case = build(recurrent=recurrent)
    batch = case.batch(2, 3).set("mask", torch.ones(2, 3, dtype=torch.bool)).to("meta")
    case.loss.to("meta")
    out, gradients = case.run(batch)
    assert all(value.is_meta for value in (*out.values(), *gradients))
    if case.on_policy:
        assert case.estimator(batch)["advantage"].is_meta
    if case.loss.target_pairs():
        SoftUpdate(case.loss).step()
        HardUpdate(case.loss).step()


def compile_whole(case, backend):
    batch = case.batch(3, 4)
    torch.compiler.reset()
    compiled = torch.compile(case.loss, fullgraph=True, backend=backend)
    for update in range(4):  # Each phase compiles once, within the first two.
        case.schedule(0.2 * update)
        with torch.compiler.set_stance("default" if update < 2 else "fail_on_recompile"):
            assert_close(case.run(batch, compiled), case.run(batch))
        case.loss.advance()


def quick(*names):
    """Every loss, of which all but these are marked slow."""
    slow = pytest.mark.slow
    return lambda test: pytest.mark.parametrize(
        "name", [each if each in names else pytest.param(each, marks=slow) for each in NAMES]
    )(test)


@quick("TD3Loss")
def test_compiles_whole_once_per_phase(name, make_case):
    compile_whole(make_case(name, warmup=1), "eager")


@pytest.mark.slow
def test_a_recurrent_loss_compiles_whole(make_case):
    compile_whole(make_case("DQNLoss", recurrent=True), "eager")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"recurrent": True}, {"group": ("a",), "agents": (2,)}])
def test_compiles_whole_through_autograd(name, make_case, options):
    compile_whole(make_case(name, warmup=1, **options), "aot_eager")


@contextmanager
def never_waiting(enabled):
    """Makes it an error for the host to wait for the GPU."""
    with ExitStack() as stack:
        if enabled:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def train(case, device="cpu", **options):
    """Five updates, so that each phase is both recorded and replayed."""
    batches = [case.batch(3, 4, seed=seed).to(device) for seed in range(5)]
    case.loss.to(device)
    learner, outs = learner_of(case, **options), []
    torch.manual_seed(3)
    for update, batch in enumerate(batches):
        case.schedule(0.9 - 0.1 * update)
        with never_waiting(learner.captured and update == 4):
            outs.append(dict(learner.step(batch)))
    assert learner.compiled == bool(options.get("compile"))
    assert learner.captured == options.get("cudagraph", False)
    return outs, dict(case.loss.state_dict())


def assert_compiled_equals_eager(build, shared=None, **compiled):
    shared = shared or {}
    expected = train(build(), **shared)
    assert_close(
        train(build(), compile="strict", **shared, **compiled), expected, atol=1e-4, rtol=1e-3
    )


@quick("ClipPPOLoss", "DistributionalDQNLoss")
def test_a_compiled_learner_equals_an_eager_one(name, make_case):
    assert_compiled_equals_eager(lambda: make_case(name, warmup=2))


def test_a_compiled_recurrent_learner_with_hard_updates(make_case):
    assert_compiled_equals_eager(
        lambda: make_case("DQNLoss", recurrent=True), {"updater": HardUpdate}
    )


@pytest.mark.cuda
def test_compiled_and_captured_learners_equal_an_eager_one(name, make_case):
    for cudagraph in (False, True):
        assert_compiled_equals_eager(
            lambda: make_case(name, warmup=2), {"device": "cuda"}, cudagraph=cudagraph
        )


@pytest.mark.cuda
def test_a_captured_recurrent_learner_equals_an_eager_one(make_case):
    shared = {"updater": HardUpdate, "device": "cuda"}
    assert_compiled_equals_eager(
        lambda: make_case("DQNLoss", recurrent=True), shared, cudagraph=True
    )
