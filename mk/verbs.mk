# docs/verbs.md describes VERBS and test-verbs.

VERBS ?= $(shell packaging/verbs-tools && echo yes)
cargo_features := $(if $(filter yes,$(VERBS)),--features verbs)

.PHONY: verbs-notice test-verbs

# Installing the tools, or changing VERBS, builds the library again.
$(cargo_library): $(BUILD)/cargo-features
$(BUILD)/cargo-features: FORCE
	@mkdir -p $(@D)
	@echo '$(cargo_features)' | cmp -s - $@ || echo '$(cargo_features)' >$@

all: verbs-notice
verbs-notice: $(library)
	@grep -q ibv_create_qp $< || echo "note: verbs (InfiniBand and RoCE) was left out. To have it," \
		"install $$(packaging/verbs-tools --packages) and run make VERBS=yes" >&2

test-verbs:
	@scripts/test verbs
