"""Readers of other tools' quantized tensors, one for each `quant_method`."""
