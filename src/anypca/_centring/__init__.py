"""Count, mean, scale and scatter, their merge, and the centred data as an operator."""
