"""The quantized backward pass of dots, convolutions and experts."""
