"""The tracer behind `fuse`. The package has another name, so that it does not hide that function."""
