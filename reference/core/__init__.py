"""What every rung shares: options, argument checks, number formats, quantising and settings."""
