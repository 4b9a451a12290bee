# docs/verbs.md describes VERBS and test-verbs.

VERBS ?= $(shell packaging/verbs-tools && echo yes)
cargo_features := $(if $(filter yes,$(VERBS)),--features verbs)

.PHONY: verbs-notice test-verbs

# Installing the tools, or changing VERBS, builds the library again.
has_verbs := grep -qs weft-with-verbs
ifneq ($(shell $(has_verbs) $(cargo_library) && echo yes),$(filter yes,$(VERBS)))
$(cargo_library): FORCE
endif

all: verbs-notice
verbs-notice: $(library)
	@$(has_verbs) $< || echo "note: verbs (InfiniBand and RoCE) was left out. To have it," \
		"install $$(packaging/verbs-tools --packages) and run make VERBS=yes" >&2

test-verbs:
	@scripts/test verbs
