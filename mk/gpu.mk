# docs/gpu.md describes these targets.

.PHONY: test-gpu gpu-bundle

test-gpu: gpu-bundle
	build/gpu/run

# Fills build/gpu with all that build/gpu/run needs, so that it can be copied to another machine.
gpu-bundle:
	@scripts/suites/gpu --build-only
