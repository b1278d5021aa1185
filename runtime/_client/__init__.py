"""The handles through which a host makes its calls."""
