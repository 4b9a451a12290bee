# docs/install.md describes the targets and variables.

PREFIX ?= /usr/local
BUILD ?= build
CARGO ?= cargo
CFLAGS ?= -O2 -g

cargo_library := $(or $(CARGO_TARGET_DIR),target)/release/libfabric.so
rust_tools := weft-run weft-stat
cargo_tools := $(addprefix $(dir $(cargo_library)),$(rust_tools))
library := $(if $(WEFT_LIB),$(WEFT_LIB)/libfabric.so.1,$(cargo_library))
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
api_version := $(shell sed -n 's/^.define FI_\(MAJOR\|MINOR\|REVISION\)_VERSION //p' \
	include/rdma/fabric.h | paste -sd.)

# A complete installation that works from wherever it is. install and dist copy it.
tree := $(BUILD)/weft
headers := $(patsubst %,$(tree)/%,$(wildcard include/rdma/*.h include/rdma/providers/*.h))
manuals := $(foreach page,$(notdir $(wildcard man/*.[1-9])), \
	$(tree)/share/man/man$(subst .,,$(suffix $(page)))/$(page))
c_tools := $(patsubst tools/%.c,$(tree)/bin/%,$(wildcard tools/*.c)) $(tree)/bin/fi_pingpong
development := $(headers) $(tree)/lib/libfabric.so $(tree)/lib/pkgconfig/libfabric.pc

compile = $(CC) -std=gnu11 -Wall -Wextra $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.c,$^)

.PHONY: all install uninstall dist demo headers clean FORCE
.DELETE_ON_ERROR:
.SECONDEXPANSION:

all: $(development) $(c_tools) $(manuals) $(rust_tools:%=$(tree)/bin/%) \
	$(tree)/lib/libfabric-weft.so $(tree)/share/doc/weft/LICENSE

# With its sources listed, `sudo make install` after `make` needs no cargo.
$(cargo_library): Cargo.toml Cargo.lock build.rs $(shell find src -type f)
	$(CARGO) build --release --locked $(cargo_features)
	@touch $@

$(cargo_tools): Cargo.toml Cargo.lock src/backend/cards.rs $$(shell find tools/$$(@F) -type f)
	$(CARGO) build --release --locked --package $(@F)
	@touch $@

$(tree)/lib/libfabric.so.1: $(library) FORCE
	@cmp -s $< $@ || install -D $< $@

# weft-run needs a name that no program's run path can answer to.
$(tree)/lib/libfabric.so $(tree)/lib/libfabric-weft.so: $(tree)/lib/libfabric.so.1
	@ln -sf $(<F) $@

$(tree)/lib/pkgconfig/libfabric.pc: pkgconfig/libfabric.pc.in Cargo.toml include/rdma/fabric.h
	@mkdir -p $(@D)
	@sed -e 's|@PREFIX@|$${pcfiledir}/../..|' -e 's/@VERSION@/$(version)/' \
		-e 's/@API_VERSION@/$(api_version)/' $< >$@

$(headers): $(tree)/%: %
	@install -D -m 644 $< $@

$(manuals): man/$$(@F)
	@install -D -m 644 $< $@

$(tree)/share/doc/weft/LICENSE: LICENSE
	@install -D -m 644 $< $@

$(rust_tools:%=$(tree)/bin/%): $(dir $(cargo_library))$$(@F)
	@install -D $< $@

# DT_RPATH, unlike DT_RUNPATH, outranks another libfabric on LD_LIBRARY_PATH.
$(c_tools): $$(wildcard tools/$$(@F).c tools/$$(@F)/*.[ch]) $(development) Cargo.toml
	@mkdir -p $(@D)
	$(compile) -DWEFT_VERSION='"$(version)"' -I$(tree)/include -L$(tree)/lib -lfabric \
		-Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../lib'

export PREFIX DESTDIR REPLACE

install: all
	@packaging/install $(tree)

uninstall:
	@packaging/uninstall

ifdef WEFT_LIB
dist: all
	@packaging/dist $(tree) $(version) $(BUILD)/dist
else
# A build of its own, since other flags would make cargo throw away the usual one.
dist:
	@packaging/anonymously $(MAKE) all BUILD=$(BUILD)/release CARGO_TARGET_DIR=$(BUILD)/release/target
	@packaging/dist $(BUILD)/release/weft $(version) $(BUILD)/dist
endif

# The flags are spelt out only for a machine with no pkg-config.
$(BUILD)/demo: examples/demo.c $(development)
	$(compile) $$(PKG_CONFIG_PATH=$(tree)/lib/pkgconfig pkg-config --cflags --libs libfabric \
		2>/dev/null || echo -I$(tree)/include -L$(tree)/lib -lfabric)

demo: $(BUILD)/demo all
	@$(tree)/bin/weft-run $<

headers:
	$(CARGO) run --quiet --locked --package weft-headers -- . include/rdma

clean:
	rm -rf $(BUILD)
	$(CARGO) clean

include $(sort $(wildcard mk/*.mk))
