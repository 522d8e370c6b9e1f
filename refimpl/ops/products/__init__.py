"""addmm and baddbmm."""
