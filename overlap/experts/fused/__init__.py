"""What the fused experts share on every GPU: the passes, and all their kernels but the GEMMs."""
