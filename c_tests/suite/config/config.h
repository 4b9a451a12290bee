/* What the cases for settings, discovery and external providers share. */
#pragma once

#include "test.h"

#include <rdma/fi_ext.h>
#include <rdma/providers/fi_log.h>

#define API_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define CHECK_TEXT(got, expected) check_text(HERE, got, expected)

void check_text(const char *where, const char *got, const char *expected);
/* Hints for reliable endpoints on this provider, or on any for NULL. */
struct fi_info *rdm_hints(const char *name);
/* The providers that answer, or with `domains` their domains: in order, without repeats, separated
 * by spaces. Frees the hints. */
const char *answers(const char *node, uint64_t flags, struct fi_info *hints, bool domains);
/* The entry of fi_getparams with this name. */
const struct fi_param *listed(const char *name);
/* A path that holds this text until the process ends. */
const char *file_holding(const char *text);
