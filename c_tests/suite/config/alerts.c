/* Settings that stop a job or have no effect are told of once, with no log level set. */

#include "config.h"

static void check_told_once(const char *text)
{
	const char *told = captured_stderr();
	CHECK_CONTAINS(told, text);
	CHECK(strchr(told, '\n') == strrchr(told, '\n'));
}

static void ask_twice(const char *name)
{
	unsetenv("FI_LOG_LEVEL");
	capture_stderr();
	for (int i = 0; i < 2; i++)
		answers(NULL, 0, rdm_hints(name), false);
}

TEST(an_unknown_provider, .once = true)
{
	setenv("FI_PROVIDER", "efa", 1);
	ask_twice(NULL);
	check_told_once("FI_PROVIDER=efa leaves no provider: the providers are hybrid,");
}

TEST(a_provider_with_no_device, .once = true)
{
	setenv("FI_PROVIDER", "verbs", 1);
	setenv("FI_VERBS_IFACE", "none", 1);
	ask_twice(NULL);
	check_told_once("FI_PROVIDER=verbs leaves no provider: ");
}

TEST(an_absent_interface_although_shm_answers, .once = true)
{
	setenv("FI_TCP_IFACE", "ib9*", 1);
	ask_twice(NULL);
	check_told_once("FI_TCP_IFACE=ib9* leaves no interface");
}

TEST(hints_that_fail_are_no_fault_of_the_settings, .once = true)
{
	setenv("FI_PROVIDER", "tcp", 1);
	ask_twice("efa");
	CHECK_TEXT(captured_stderr(), "");
}

TEST(a_variable_that_would_change_behaviour, .once = true)
{
	setenv("FI_HOOK", "perf", 1);
	setenv("FI_VERBS_PREFER_XRC", "no", 1);
	setenv("FI_UNIVERSE_SIZE", "4096", 1);
	ask_twice(NULL);
	check_told_once("FI_HOOK has no effect");
}

TEST(one_address_format_can_be_chosen, .once = true)
{
	setenv("FI_ADDR_FORMAT", "FI_ADDR_STR", 1);
	CHECK_TEXT(answers(NULL, 0, rdm_hints(NULL), false), "shm");
}
