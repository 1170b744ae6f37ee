"""The rules that every function shares: arrays, dtypes, parameters, one call, and the runtime."""
