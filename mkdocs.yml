site_name: hmops
site_dir: build/manual
use_directory_urls: false # so that the result opens without a server
strict: true
theme: readthedocs
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  links:
    # Some lead to the repository's other files. tests/test_docs.py checks every link.
    not_found: ignore
    unrecognized_links: ignore
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels] # the second has Spec, and is no package
          options:
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
            filters: public
            show_submodules: false
nav:
  - index.md
  - Guides:
      - guides/transformers.md
      - guides/checkpoints.md
      - guides/load-balancing.md
      - guides/distributed.md
      - guides/modules.md
      - guides/transforms.md
      - guides/custom-kernels.md
      - guides/defining-ops.md
      - guides/testing.md
      - guides/diagnostics.md
      - guides/ascend.md
      - guides/migration.md
  - Reference:
      - reference/ops.md
      - reference/sparse-attention.md
      - reference/primitives.md
      - reference/backends.md
      - reference/performance.md
      - reference/glossary.md
      - compatibility.md
  - API:
      - reference/api/hmops.md
      - reference/api/nn.md
      - reference/api/transformers.md
      - reference/api/testing.md
      - reference/api/diagnostics.md
  - Internals:
      - internals/architecture.md
      - internals/cpu-kernels.md
      - internals/triton-kernels.md
      - internals/triton-sparse.md
