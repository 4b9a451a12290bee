/* What the runner tells the process of each case, through its environment. */
#pragma once

#define LIBRARY_VARIABLE "WEFT_TEST_LIBRARY"
#define ISOLATED_VARIABLE "WEFT_TEST_ISOLATED"
#define OWN_MOUNTS_VARIABLE "WEFT_TEST_OWN_MOUNTS"
#define PLAIN_USER_VARIABLE "WEFT_TEST_PLAIN_USER"
#define TIME_SCALE_VARIABLE "WEFT_TEST_TIME_SCALE"

enum { EXIT_SKIPPED = 77 };
