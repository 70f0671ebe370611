"""The GPU rungs. Each is one source that runs on a device, or on the host in the emulator."""
