# Builds the C tests against the headers in INCLUDE and the libfabric.so.1 in LIB.
# scripts/c-test calls it; docs/testing.md says what each folder is for.

INCLUDE := ../include
LIB := ../target/debug
OUT := ../build/c_tests

CFLAGS ?= -O1 -g
flags := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -MMD -MP -I$(INCLUDE) -Iharness
library := -Wl,--as-needed -L$(LIB) -l:libfabric.so.1 -ldl -lm

sources := $(sort $(wildcard harness/*.c suite/*.c suite/*/*.c faults/*.c faults/*/*.c))
objects := $(sources:%.c=$(OUT)/%.o)
programs := $(patsubst programs/%.c,$(OUT)/%,$(wildcard programs/*.c))
doubles := $(patsubst doubles/%.c,$(OUT)/%.so,$(wildcard doubles/*.c))

.PHONY: all
all: $(OUT)/weft-tests $(programs) $(doubles)

# The folders are prerequisites so that removing a file removes its cases.
$(OUT)/weft-tests: $(objects) $(sort $(dir $(sources)))
	$(CC) -pthread -rdynamic $(LDFLAGS) -o $@ $(objects) $(library)

$(OUT)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(flags) $(CFLAGS) -c -o $@ $<

$(programs): $(OUT)/%: programs/%.c
	@mkdir -p $(@D)
	$(CC) $(flags) $(CFLAGS) $(LDFLAGS) -o $@ $< $(filter $(objects),$^) $(library)

$(OUT)/as_plain_user: $(OUT)/harness/plain_user.o

$(doubles): $(OUT)/%.so: doubles/%.c
	@mkdir -p $(@D)
	$(CC) $(flags) $(CFLAGS) $(LDFLAGS) -shared -fPIC -o $@ $< $(library)

-include $(objects:.o=.d) $(programs:=.d) $(doubles:.so=.d)
