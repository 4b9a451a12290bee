#include "config.h"

#include <sys/stat.h>

static struct fi_provider vendor = {.name = "vendor"};

TEST(levels_providers_and_subsystems_filter_lines, .once = true)
{
	unsetenv("FI_LOG_LEVEL");
	CHECK(!fi_log_enabled(&vendor, FI_LOG_WARN, FI_LOG_CORE));
	OK(fi_param_set(NULL, "log_level", "Trace"));
	OK(fi_param_set(NULL, "log_subsys", "^cq,eq"));
	CHECK(fi_log_enabled(&vendor, FI_LOG_TRACE, FI_LOG_AV));
	CHECK(!fi_log_enabled(&vendor, FI_LOG_INFO, FI_LOG_AV));
	CHECK(!fi_log_enabled(&vendor, FI_LOG_WARN, FI_LOG_EQ));
	CHECK(!fi_log_enabled(&vendor, FI_LOG_WARN, (enum fi_log_subsys)99));

	capture_stderr();
	fi_log(&vendor, FI_LOG_WARN, FI_LOG_EP_CTRL, "connect", 12, "%s %d\n", "port", 7);
	const char *line = captured_stderr();
	int pid, end = 0;
	sscanf(line, "libfabric:%d:%*d::%n", &pid, &end);
	CHECK_TEXT(line + end, "vendor:ep_ctrl:connect():12<warn> port 7\n");
	CHECK_EQ(pid, getpid());

	OK(fi_param_set(NULL, "log_prov", "tcp"));
	CHECK(!fi_log_enabled(&vendor, FI_LOG_WARN, FI_LOG_AV));
}

TEST(paced_lines_wait_for_the_interval, .once = true)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_LOG_INTERVAL", "3600000", 1);
	uint64_t show_time = 0;
	CHECK(fi_log_ready(&vendor, FI_LOG_WARN, FI_LOG_CORE, &show_time));
	CHECK(!fi_log_ready(&vendor, FI_LOG_WARN, FI_LOG_CORE, &show_time));
	show_time -= 3600000;
	CHECK(fi_log_ready(&vendor, FI_LOG_WARN, FI_LOG_CORE, &show_time));
}

TEST(a_directory_gets_a_private_file, .once = true)
{
	char directory[] = "/tmp/weft-log-XXXXXX", path[64], line[256];
	CHECK(mkdtemp(directory));
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_LOG_LOCATION", directory, 1);
	FI_WARN(&vendor, FI_LOG_CORE, "to a file\n");
	RETURNS(fi_param_set(NULL, "log_location", "stdout"), -FI_EBUSY);
	sprintf(path, "%s/ofi_%d.log", directory, getpid());
	FILE *file = fopen(path, "r");
	struct stat status;
	CHECK(file && fgets(line, sizeof line, file));
	SYSTEM(fstat(fileno(file), &status));
	fclose(file);
	SYSTEM(unlink(path));
	SYSTEM(rmdir(directory));
	CHECK_CONTAINS(line, "to a file");
	CHECK_EQ(status.st_mode & 0777, 0600);
}

TEST(an_existing_file_is_never_overwritten, .once = true)
{
	const char *path = file_holding("precious");
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_LOG_LOCATION", path, 1);
	capture_stderr();
	FI_WARN(&vendor, FI_LOG_CORE, "still seen\n");
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, "FI_LOG_LOCATION: cannot create");
	CHECK_CONTAINS(log, "still seen");
	struct stat status;
	SYSTEM(stat(path, &status));
	CHECK_EQ(status.st_size, strlen("precious"));
}

static char heard[4096];

static int unfiltered_warnings(const struct fi_provider *from, enum fi_log_level level,
			       enum fi_log_subsys subsystem, uint64_t flags)
{
	(void)from, (void)subsystem;
	return level == FI_LOG_WARN && !(flags & FI_LOG_PROV_FILTERED);
}

static void record(const struct fi_provider *from, enum fi_log_level level,
		 enum fi_log_subsys subsystem, const char *function, int line, const char *text)
{
	(void)level, (void)subsystem, (void)function, (void)line;
	/* A logger may call back into the library. */
	int interval;
	fi_param_get_int(NULL, "log_interval", &interval);
	size_t used = strlen(heard);
	snprintf(heard + used, sizeof heard - used, "%s: %s", from->name, text);
}

TEST(an_imported_logger_hears_everything_until_it_is_closed, .once = true, .quick = true)
{
	unsetenv("FI_LOG_LEVEL");
	struct fi_ops_log ops = {.enabled = unfiltered_warnings, .log = record};
	struct fid_logging logger = {.ops = &ops}, second = {.ops = &ops};
	OK(fi_import_log(API_VERSION, 0, &logger));
	RETURNS(fi_import_log(API_VERSION, 0, &second), -FI_EALREADY);

	setenv("FI_LOG_PROV", "shm,vendor", 1);
	struct fi_info *hints = rdm_hints(NULL);
	hints->domain_attr->cq_data_size = 9;
	CHECK_TEXT(answers(NULL, 0, hints, false), "");
	FI_WARN_SPARSE(&vendor, FI_LOG_CORE, "%d\n", 42);
	CHECK_TEXT(heard, "shm: no match: domain_attr.cq_data_size: asked 9, offered at most 8\nvendor: 42\n");

	OK(fi_close(&logger.fid));
	CHECK(!fi_log_enabled(&vendor, FI_LOG_WARN, FI_LOG_CORE));
	OK(fi_import_log(API_VERSION, 0, &second));
	OK(fi_close(&second.fid));
}

TEST(fi_open_refuses_what_it_cannot_serve, .once = true)
{
	struct fid *fid;
	RETURNS(fi_open(API_VERSION, "mr_cache", NULL, 0, 0, &fid, NULL), -FI_ENOSYS);
	RETURNS(fi_open(API_VERSION, NULL, NULL, 0, 0, &fid, NULL), -FI_EINVAL);
	RETURNS(fi_open(API_VERSION, "logging", NULL, 0, 0, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_open(FI_VERSION(1, 12), "logging", NULL, 0, 0, &fid, NULL), -FI_EINVAL);
	RETURNS(fi_open(API_VERSION, "logging", &fid, 8, 0, &fid, NULL), -FI_EINVAL);
	RETURNS(fi_open(API_VERSION, "logging", NULL, 0, 1, &fid, NULL), -FI_EBADFLAGS);
	OK(fi_open(API_VERSION, "LOGGING", NULL, 0, 0, &fid, NULL));
	RETURNS(fi_import_fid(fid, fid, 0), -FI_EINVAL);
	OK(fi_close(fid));
}
