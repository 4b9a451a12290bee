#include "config.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

static struct fi_provider vendor = {.name = "vendor"};

static int linger(void)
{
	int value;
	OK(fi_param_get_int(NULL, "linger", &value));
	return value;
}

TEST(each_type_is_read_as_people_write_it, .once = true, .quick = true)
{
	OK(fi_param_define(&vendor, "flag", FI_PARAM_BOOL, "A flag"));
	OK(fi_param_define(&vendor, "count", FI_PARAM_INT, "At most %d, or %.1f", 7, 2.5));
	OK(fi_param_define(&vendor, "size", FI_PARAM_SIZE_T, "A size"));
	OK(fi_param_define(&vendor, "text", FI_PARAM_STRING, "Some text"));
	int numbers[2] = {5, 5};
	size_t size;
	char *text;
	RETURNS(fi_param_get_int(&vendor, "count", numbers), -FI_ENODATA);
	RETURNS(fi_param_get_int(&vendor, "other", numbers), -FI_ENOENT);
	setenv("FI_VENDOR_FLAG", " Yes\r", 1);
	setenv("FI_VENDOR_COUNT", "-0x10", 1);
	setenv("FI_VENDOR_SIZE", "\"2M\"", 1);
	setenv("FI_VENDOR_TEXT", " as it is ", 1);
	OK(fi_param_get_bool(&vendor, "flag", numbers));
	CHECK(numbers[0] == 1 && numbers[1] == 5);
	OK(fi_param_get_int(&vendor, "count", numbers));
	CHECK(numbers[0] == -16 && numbers[1] == 5);
	OK(fi_param_get_size_t(&vendor, "size", &size));
	CHECK_EQ(size, 2 * MIB);
	OK(fi_param_get_str(&vendor, "text", &text));
	CHECK_TEXT(text, " as it is ");
	CHECK_CONTAINS(listed("FI_VENDOR_COUNT")->help_string, "vendor: At most 7, or 2.5");
}

TEST(bad_calls_are_refused, .once = true)
{
	int value;
	RETURNS(fi_param_define(&vendor, NULL, FI_PARAM_INT, "Help"), -FI_EINVAL);
	RETURNS(fi_param_define(&vendor, "a", FI_PARAM_INT, "%s", ""), -FI_EINVAL);
	RETURNS(fi_param_define(&vendor, "a", (enum fi_param_type)9, "Help"), -FI_EINVAL);
	RETURNS(fi_param_get(NULL, NULL, &value), -FI_EINVAL);
	RETURNS(fi_param_get(NULL, "linger", NULL), -FI_EINVAL);
	RETURNS(fi_param_set(NULL, NULL, "1"), -FI_EINVAL);
	RETURNS(fi_param_set(NULL, "linger", "soon"), -FI_EINVAL);
	RETURNS(fi_param_set_int(NULL, "tcp_port_low_range", 65536), -FI_EINVAL);
	RETURNS(fi_getparams(NULL, &value), -FI_EINVAL);
}

TEST(a_bad_value_is_named_and_never_read_as_zero, .once = true)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_LINGER", "5 s", 1);
	int value = 77;
	capture_stderr();
	RETURNS(fi_param_get_int(NULL, "linger", &value), -FI_EINVAL);
	CHECK_CONTAINS(captured_stderr(),
		       "FI_LINGER=\"5 s\", set by the environment, is ignored: it accepts a whole number");
	CHECK_EQ(value, 77);
	CHECK_CONTAINS(listed("FI_LINGER")->help_string, "In force: 5000, by default");
}

TEST(the_administrator_outranks_the_program, .once = true, .quick = true)
{
	OK(fi_param_set_int(NULL, "Fi_Linger", 1));
	CHECK_EQ(linger(), 1);
	CHECK(!getenv("FI_LINGER"));
	CHECK_CONTAINS(listed("FI_LINGER")->help_string, "In force: 1, set by the program");

	setenv("FI_CONFIG_FILE", file_holding("\xef\xbb\xbf# site\r\n\r\n FI_LINGER = '2' # ms\r\n"), 1);
	CHECK_EQ(linger(), 2);
	CHECK_CONTAINS(listed("FI_LINGER")->help_string, ", line 3");

	setenv("FI_LINGER", "3", 1);
	setenv("FI_LOG_LEVEL", "warn", 1);
	capture_stderr();
	OK(fi_param_set_int(NULL, "linger", 4));
	CHECK_CONTAINS(captured_stderr(), "FI_LINGER=\"4\" is overridden by \"3\", set by the environment");
	CHECK_TEXT(listed("FI_LINGER")->value, "3");

	setenv("FI_PREFER_SYSCONFIG", "on", 1);
	CHECK_EQ(linger(), 2);

	unsetenv("FI_CONFIG_FILE");
	unsetenv("FI_LINGER");
	CHECK_EQ(linger(), 4);
	OK(fi_param_set(NULL, "linger", NULL));
	CHECK(!listed("FI_LINGER")->value);
}

TEST(a_setting_may_come_before_its_definition_and_strings_last, .once = true, .quick = true)
{
	char *first, *second;
	OK(fi_param_set(NULL, "vendor_text", "first"));
	OK(fi_param_define(&vendor, "text", FI_PARAM_STRING, "Some text"));
	OK(fi_param_get_str(&vendor, "text", &first));
	OK(fi_param_set_str(&vendor, "text", "second"));
	OK(fi_param_get_str(&vendor, "text", &second));
	CHECK_TEXT(first, "first");
	CHECK_TEXT(second, "second");
}

TEST(the_provider_filter_cannot_change_once_used, .once = true)
{
	unsetenv("FI_PROVIDER");
	OK(fi_param_set(NULL, "provider", "tcp"));
	OK(fi_param_set(NULL, "provider", "shm"));
	CHECK_TEXT(answers(NULL, 0, NULL, false), "shm");
	OK(fi_param_set(NULL, "provider", "shm"));
	RETURNS(fi_param_set(NULL, "provider", "tcp"), -FI_EBUSY);
	RETURNS(fi_param_set(NULL, "provider", NULL), -FI_EBUSY);
	CHECK_TEXT(answers(NULL, 0, NULL, false), "shm");
}

TEST(slips_are_reported_once_and_only_when_logging, .once = true)
{
	setenv("FI_TCP_IFAEC", "lo", 1);
	setenv("FI_TCP_NODELAY", "1", 1);
	setenv("FI_PROVIDER", "shm,tpc", 1);
	setenv("FI_CONFIG_FILE", file_holding("FI_LINGER 5\n"), 1);
	capture_stderr();
	answers(NULL, 0, NULL, false);
	CHECK_TEXT(captured_stderr(), "");

	OK(fi_param_set(NULL, "log_level", "warn"));
	capture_stderr();
	answers(NULL, 0, NULL, false);
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, "FI_TCP_IFAEC, set by the environment, is unknown: did you mean FI_TCP_IFACE?");
	CHECK_CONTAINS(log, "line 1 is ignored: expected NAME=value");
	CHECK_CONTAINS(log, "FI_PROVIDER holds \"tpc\"");
	CHECK(!strstr(log, "NODELAY"));

	capture_stderr();
	answers(NULL, 0, NULL, false);
	CHECK_TEXT(captured_stderr(), "");
}

TEST(a_missing_file_is_reported, .once = true)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_CONFIG_FILE", "/dev/null/libfabric.conf", 1);
	capture_stderr();
	answers(NULL, 0, NULL, false);
	CHECK_CONTAINS(captured_stderr(), "/dev/null/libfabric.conf: cannot be read");
}

TEST(the_secret_is_never_shown, .once = true)
{
	setenv("FI_LOG_LEVEL", "debug", 1);
	setenv("FI_TCP_SECRET", "swordfish1", 1);
	setenv("FI_TCP_SECRT", "swordfish2", 1);
	setenv("FI_CONFIG_FILE", file_holding("FI_TCP_SECRET swordfish3\n"), 1);
	capture_stderr();
	OK(fi_param_set(NULL, "tcp_secret", "swordfish4"));
	const struct fi_param *secret = listed("FI_TCP_SECRET");
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, "overridden");
	CHECK(!strstr(log, "swordfish") && !strstr(secret->help_string, "swordfish"));
	CHECK_TEXT(secret->value, "(hidden)");
}

TEST(a_garbled_secret_leaves_no_port_open)
{
	struct node *node = OPEN_NODE();
	struct fid_ep *ep;
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_CONFIG_FILE", file_holding("FI_LINGER=1\nFI_TCP_SECRET=\"swordfish\n"), 1);
	answers(NULL, 0, NULL, false);
	if (!provider_is("shm")) {
		capture_stderr();
		RETURNS(fi_endpoint(node->domain, node->info, &ep, NULL), -FI_EINVAL);
		CHECK_CONTAINS(captured_stderr(), ", line 2 fails to set FI_TCP_SECRET");
		OK(fi_param_set(NULL, "tcp_secret", "another"));
	}
	OPEN_PAIR(a, b);
	TRANSFER(a, b, 8);
}

static void *keep_setting(void *is_done)
{
	while (!*(atomic_bool *)is_done)
		OK(fi_param_set_int(NULL, "linger", 1));
	return NULL;
}

TEST(a_child_forked_beside_a_busy_thread_can_read_settings, .once = true)
{
	atomic_bool is_done = false;
	pthread_t thread;
	OK(fi_param_set_int(NULL, "linger", 1));
	CHECK_EQ(pthread_create(&thread, NULL, keep_setting, &is_done), 0);
	for (int i = 0; i < 50; i++) {
		pid_t child = fork();
		if (!child) {
			alarm((unsigned)scaled(10));
			_exit(linger() != 1);
		}
		int status;
		SYSTEM(waitpid(child, &status, 0));
		CHECK_EQ(status, 0);
	}
	is_done = true;
	pthread_join(thread, NULL);
}
