"""Facts about GPUs, and the roofline that follows from them."""
