site_name: grouped_gemm
site_dir: build/site
use_directory_urls: false # so that the pages open from a folder
theme:
  name: material
  font: false
strict: true
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            show_bases: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
nav:
  - index.md
  - Tasks: [finetuning.md, serving.md, training.md, distributed.md, api.md]
  - Topics:
      [install.md, transformers.md, quantization.md, fp8.md, trainers.md, backends.md, blaslt.md, compat.md]
  - reference.md
  - benchmark.md
  - glossary.md
  - architecture.md
