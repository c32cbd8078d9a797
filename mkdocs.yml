site_name: typedopt
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Frameworks: [torch.md, trainers.md, keras.md, jax.md, loops.md, migrating.md]
  - Topics: [optimizers.md, wrappers.md, schedules.md, memory.md, precision.md, matrices.md, sparse.md, minimizing.md, checkpoints.md, types.md]
  - Devices and runtimes: [cuda.md, devices.md, onnx.md]
  - Extending it: [writing-optimizers.md, writing-wrappers.md, embedding.md, architecture.md]
  - speed.md
  - api.md
