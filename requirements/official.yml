# The official OpenMMLab stack. conda-forge has mmcv prebuilt, so nothing is compiled.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - pytorch=2.1.*=cpu*
  - torchvision=*=cpu*
  - mmcv=2.1.0=cpu*
  - mmengine
  - numba
  - numpy<2
  - setuptools<80
  - pip
