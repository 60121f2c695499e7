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
  - own-env.md
  - tutorials.md
  - Envs:
      - transitions.md
      - envs.md
      - parallel.md
      - transforms.md
      - tasks.md
      - multi-agent.md
  - Learning:
      - collectors.md
      - modules.md
      - returns.md
      - losses.md
      - buffers.md
      - compiling.md
  - Runs:
      - runs.md
      - recipes.md
      - checkpoints.md
      - logs.md
      - export.md
      - distributed.md
  - Offline and safe RL:
      - datasets.md
      - offline.md
      - safe.md
      - diffuser.md
  - Help:
      - porting.md
      - porting-sb3.md
      - troubleshooting.md
      - limits.md
  - The project:
      - performance.md
      - results.md
      - architecture.md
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
      - api/testing.md
