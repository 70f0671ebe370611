"""From the probes that failed to a finding for each cause."""
