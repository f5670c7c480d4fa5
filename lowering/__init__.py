"""Groups ops into row kernels, renders their source, and hands the rest to Inductor."""
