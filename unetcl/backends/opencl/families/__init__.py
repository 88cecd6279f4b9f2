"""The tuned kernels' launches, one package for each kind of device."""
