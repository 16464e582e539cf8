"""The parts of decision-focused fine-tuning, which `controllers.finetune` joins."""
