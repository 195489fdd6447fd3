# The latest Python, for the losses without mmseg and mmdet.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
