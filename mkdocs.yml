site_name: dimc
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false  # Else each page would fetch a script from another site.
hooks: [tools/mkdocs_hooks.py]
validation:
  links:
    anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ['!^_', '^__(init|call)__$']
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - Tasks:
      - docs/embeddings.md
      - docs/chat.md
      - docs/agents.md
      - docs/speech.md
      - docs/pytorch.md
      - docs/tutorial.md
      - docs/training.md
      - docs/fine-tuning.md
      - docs/gpu.md
      - docs/interfaces.md
  - Writing models:
      - docs/language.md
      - docs/loops.md
      - docs/streams.md
      - docs/sharding.md
      - docs/returnn.md
      - docs/porting.md
  - Reference:
      - docs/usage.md
      - docs/serving.md
      - docs/checkpoints.md
      - docs/api.md
      - docs/reference.md
      - docs/frontend.md
      - docs/artifacts.md
      - docs/xla.md
      - docs/performance.md
      - docs/glossary.md
      - CHANGELOG.md
  - Internals:
      - CONTRIBUTING.md
      - docs/families.md
      - docs/architecture.md
      - docs/ir.md
      - docs/kernels.md
      - docs/cuda.md
      - docs/gpu-check.md
      - tools/cudasim/README.md
