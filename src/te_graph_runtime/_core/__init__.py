"""What every other package builds on: options, schedules, signatures, causes and aliases."""
