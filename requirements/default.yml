# The default stack's interpreter. Its Python packages come from PyPI: see default.txt.
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Not 3.15, which mmdetection's dependency imaug excludes.
  - python=3.14
  - pip
  # opencv-python links to these, which a headless machine lacks.
  - libgl
  - libglib
