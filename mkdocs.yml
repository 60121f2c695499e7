site_name: rlkit
site_description: Reinforcement learning parts for PyTorch that exchange TensorDicts and compile
site_dir: build/site
use_directory_urls: false  # so that the site opens from the disk
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:Docstrings]
            filters: ["!^_", "^_(reset|step)$"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Guides:
      - own-env.md
      - own-algorithm.md
      - own-data.md
      - runs.md
      - algorithms.md
      - experiments.md
      - export.md
      - tutorials.md
      - porting-sb3.md
      - porting.md
      - troubleshooting.md
  - Concepts:
      - transitions.md
      - compiling.md
      - gpu.md
      - checkpoints.md
      - architecture.md
  - Reference:
      - envs.md
      - parallel.md
      - batched.md
      - transforms.md
      - tasks.md
      - multi-agent.md
      - collectors.md
      - multi-collector.md
      - buffers.md
      - datasets.md
      - tables.md
      - modules.md
      - returns.md
      - losses.md
      - recipes.md
      - goals-and-memory.md
      - q-learning.md
      - offline.md
      - safe.md
      - diffuser.md
      - logs.md
      - distributed.md
  - The project:
      - performance.md
      - results.md
      - limits.md
      - CONTRIBUTING.md
      - CHANGELOG.md
  - API:
      - api/specs.md
      - api/envs.md
      - api/collectors.md
      - api/data.md
      - api/modules.md
      - api/returns.md
      - api/objectives.md
      - api/graphs.md
      - api/training.md
      - api/recipes.md
      - api/experiments.md
      - api/testing.md
