/* Runs each chosen case, for each provider, in a process of its own. */
#include "isolation.h"
#include "plain_user.h"
#include "settings.h"
#include "test.h"

#include <fnmatch.h>
#include <getopt.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

static const char usage[] =
	"usage: weft-tests --lib DIR [OPTION]... [PATTERN]...\n"
	"Runs the cases whose name (FILE.case) or FILE matches a shell pattern, or all of them.\n"
	"  --lib DIR          the folder of the libfabric.so.1 to test\n"
	"  --providers A,B    default: hybrid,tcp,shm\n"
	"  --exclude PATTERN  leave these cases out; may be repeated\n"
	"  --quick            only the quick subset\n"
	"  --time-scale N     multiply every time limit by N\n"
	"  --jobs N           cases at once; default 2\n"
	"  --wrap COMMAND     run each case under a command, such as valgrind\n"
	"  --no-isolation     stay in this network namespace, with this user and its limits\n"
	"  --verbose          name every case, and show its output\n"
	"  --list             name the cases without running them, and say why any does not apply\n";

enum { MAX_CASES = 4096, MAX_JOBS = 64, MAX_EXCLUDES = 64, DEFAULT_SECONDS = 30 };

static struct named_case {
	char name[128], file[64];
	const struct test_case *test;
} cases[MAX_CASES];
static size_t case_count;

static struct job {
	pid_t pid;
	int output;
	double start, limit;
	const char *name, *provider;
} jobs[MAX_JOBS];

static struct {
	const char *library, *wrap, *excludes[MAX_EXCLUDES];
	char *providers, **patterns;
	int jobs, exclude_count;
	bool quick, own_mounts, own_network, verbose, list;
} options = {.wrap = "", .jobs = 2, .own_network = true};

static int passed, failed, skipped;
static sigset_t child_signal;

void test_register(const struct test_case *test)
{
	CHECK(case_count < MAX_CASES);
	struct named_case *named = &cases[case_count++];
	const char *file = basename(test->file);
	snprintf(named->file, sizeof named->file, "%.*s", (int)strcspn(file, "."), file);
	snprintf(named->name, sizeof named->name, "%.*s.%s", (int)strcspn(file, "."), file,
		 test->function);
	named->test = test;
}

static void check_library(void)
{
	struct stat loaded, expected;
	const char *path = getenv(LIBRARY_VARIABLE);
	CHECK(path);
	SYSTEM(stat(path, &expected));
	SYSTEM(stat(library_path(), &loaded));
	if (loaded.st_dev != expected.st_dev || loaded.st_ino != expected.st_ino)
		FAIL("loaded %s in place of %s", library_path(), path);
}

static int run_here(const char *name)
{
	check_library();
	for (size_t i = 0; i < case_count; i++)
		if (!strcmp(cases[i].name, name)) {
			cases[i].test->run();
			close_all_nodes();
			return EXIT_SUCCESS;
		}
	FAIL("no case is called %s", name);
}

static _Noreturn void become_case(const struct job *job)
{
	char *command, *self = realpath("/proc/self/exe", NULL);
	setpgid(0, 0);
	if (options.own_network && become_plain_user())
		setenv(PLAIN_USER_VARIABLE, "1", 1);
	/* A change of user would clear this. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(job->output, STDOUT_FILENO);
	dup2(job->output, STDERR_FILENO);
	sigprocmask(SIG_UNBLOCK, &child_signal, NULL);
	if (options.own_mounts) {
		isolate(options.own_network);
		setenv(OWN_MOUNTS_VARIABLE, "1", 1);
	}
	if (options.own_mounts && options.own_network)
		setenv(ISOLATED_VARIABLE, "1", 1);
	else
		setenv("FI_TCP_IFACE", "lo", 0);
	/* The machine may have a libfabric, which would take over some names. */
	setenv("FI_BACKEND", "none", 1);
	if (!*options.wrap)
		execl(self, self, "--case", job->name, job->provider, NULL);
	SYSTEM(asprintf(&command, "exec %s \"$0\" --case \"$1\" \"$2\"", options.wrap));
	execl("/bin/sh", "sh", "-c", command, self, job->name, job->provider, NULL);
	FAIL("cannot start a shell: %s", strerror(errno));
}

static void show_output(int output)
{
	char line[1024];
	FILE *file = fdopen(dup(output), "r");
	rewind(file);
	while (fgets(line, sizeof line, file))
		printf("    %s", line);
	fclose(file);
}

static void report(const struct job *job, int status, bool late)
{
	bool skip = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED;
	int *tally = !status ? &passed : skip && !getenv("CI") ? &skipped : &failed;
	++*tally;
	if (!status && !options.verbose)
		return;
	printf("%s %s on %s (%.2f s)\n", !status ? "ok" : skip ? "SKIP" : "FAIL", job->name,
	       job->provider, now() - job->start);
	show_output(job->output);
	if (late)
		printf("    still running after %g s\n", job->limit);
	else if (WIFSIGNALED(status))
		printf("    %s\n", strsignal(WTERMSIG(status)));
	fflush(stdout);
}

/* Returns whether the slot is free. */
static bool reap(struct job *job)
{
	int status;
	siginfo_t ended = {0};
	if (!job->pid)
		return true;
	/* The case stays a zombie until its group is killed, so that the id cannot be reused. */
	SYSTEM(waitid(P_PID, job->pid, &ended, WEXITED | WNOHANG | WNOWAIT));
	if (!ended.si_pid && now() - job->start < job->limit)
		return false;
	kill(-job->pid, SIGKILL);
	SYSTEM(waitpid(job->pid, &status, 0));
	report(job, status, !ended.si_pid);
	close(job->output);
	job->pid = 0;
	return true;
}

/* Returns early when a case ends. */
static void pause_briefly(void)
{
	sigtimedwait(&child_signal, NULL, &(struct timespec){.tv_nsec = 200000000});
}

static void start(const struct named_case *named, const char *name_of_provider)
{
	struct job *job = jobs;
	while (!reap(job))
		if (++job == jobs + options.jobs) {
			job = jobs;
			pause_briefly();
		}
	*job = (struct job){
		.output = memfd_create("output", MFD_CLOEXEC),
		.start = now(),
		.limit = scaled(named->test->seconds ? named->test->seconds : DEFAULT_SECONDS),
		.name = named->name,
		.provider = name_of_provider,
	};
	SYSTEM(job->pid = fork());
	if (!job->pid)
		become_case(job);
}

static bool matches(const struct named_case *named, const char *pattern)
{
	return !fnmatch(pattern, named->name, 0) || !fnmatch(pattern, named->file, 0);
}

static bool is_chosen(const struct named_case *named)
{
	if (options.quick && !named->test->quick)
		return false;
	for (int i = 0; i < options.exclude_count; i++)
		if (matches(named, options.excludes[i]))
			return false;
	for (char **pattern = options.patterns; *pattern; pattern++)
		if (named->test->on_request ? !strcmp(*pattern, named->name) : matches(named, *pattern))
			return true;
	return !*options.patterns && !named->test->on_request;
}

static bool has_word(const char *words, const char *word)
{
	for (size_t len; *words; words += len + (words[len] == ' ')) {
		len = strcspn(words, " ");
		if (len == strlen(word) && !strncmp(words, word, len))
			return true;
	}
	return false;
}

static void run_on_providers(const struct named_case *named)
{
	char *rest = strcpy(buffer_of(strlen(options.providers) + 1), options.providers);
	bool applies = false;
	for (char *name; (name = strsep(&rest, ",")) && !(applies && named->test->once);) {
		if (named->test->providers && !has_word(named->test->providers, name))
			continue;
		applies = true;
		if (!options.list)
			start(named, name);
	}
	if (options.list && applies)
		puts(named->name);
	else if (options.list)
		printf("%s: only on %s%s%s\n", named->name, named->test->providers,
		       named->test->because ? ", because " : "", named->test->because ?: "");
}

/* The long cases go first, so that none is left to run alone at the end. */
static void run_chosen(void)
{
	for (int is_long = 1; is_long >= 0; is_long--)
		for (size_t i = 0; i < case_count; i++)
			if ((cases[i].test->seconds > DEFAULT_SECONDS && !options.list) == is_long &&
			    is_chosen(&cases[i]))
				run_on_providers(&cases[i]);
}

static _Noreturn void refuse(const char *reason)
{
	fprintf(stderr, "weft-tests: %s\n%s", reason, usage);
	exit(2);
}

static void parse_options(int argc, char **argv)
{
	static const struct option known[] = {
		{"lib", 1, NULL, 'L'},	      {"providers", 1, NULL, 'p'}, {"exclude", 1, NULL, 'x'},
		{"quick", 0, NULL, 'q'},      {"time-scale", 1, NULL, 't'}, {"jobs", 1, NULL, 'j'},
		{"wrap", 1, NULL, 'w'},	      {"no-isolation", 0, NULL, 'n'}, {"verbose", 0, NULL, 'v'},
		{"list", 0, NULL, 'l'},	      {"help", 0, NULL, 'h'},	   {0},
	};
	options.providers = "hybrid,tcp,shm";
	for (int option; (option = getopt_long(argc, argv, "p:x:qj:vh", known, NULL)) != -1;)
		switch (option) {
		case 'L': options.library = optarg; break;
		case 'p': options.providers = optarg; break;
		case 'q': options.quick = true; break;
		case 'j': options.jobs = atoi(optarg); break;
		case 'w': options.wrap = optarg; break;
		case 'n': options.own_network = false; break;
		case 'v': options.verbose = true; break;
		case 'l': options.list = true; break;
		case 't': setenv(TIME_SCALE_VARIABLE, optarg, 1); break;
		case 'x':
			if (options.exclude_count == MAX_EXCLUDES)
				refuse("too many --exclude options");
			options.excludes[options.exclude_count++] = optarg;
			break;
		case 'h': fputs(usage, stdout); exit(EXIT_SUCCESS);
		default: refuse("bad option");
		}
	options.patterns = argv + optind;
	if (options.jobs < 1 || options.jobs > MAX_JOBS || scaled(1) <= 0)
		refuse("--jobs or --time-scale is out of range");
}

static void choose_library(void)
{
	char *path, *search, *folder = options.library ? realpath(options.library, NULL) : NULL;
	const char *inherited = getenv("LD_LIBRARY_PATH");
	if (!folder)
		refuse("--lib must name a folder");
	SYSTEM(asprintf(&path, "%s/libfabric.so.1", folder));
	SYSTEM(asprintf(&search, "%s%s%s", folder, inherited ? ":" : "", inherited ? inherited : ""));
	setenv(LIBRARY_VARIABLE, path, 1);
	setenv("LD_LIBRARY_PATH", search, 1);
	printf("testing %s\n", path);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	if (argc == 4 && !strcmp(argv[1], "--case")) {
		provider = argv[3];
		return run_here(argv[2]);
	}
	parse_options(argc, argv);
	if (options.list) {
		run_chosen();
		return EXIT_SUCCESS;
	}
	choose_library();
	/* A user namespace could take a device or a locked-memory allowance away. */
	options.own_mounts = (options.own_network || !geteuid()) && can_isolate(options.own_network);
	sigemptyset(&child_signal);
	sigaddset(&child_signal, SIGCHLD);
	sigprocmask(SIG_BLOCK, &child_signal, NULL);
	run_chosen();
	for (int i = 0; i < options.jobs; i++)
		while (!reap(&jobs[i]))
			pause_briefly();
	if (!passed && !failed && !skipped)
		refuse("no case matches");
	printf("%d passed, %d failed", passed, failed);
	printf(skipped ? ", %d skipped\n" : "\n", skipped);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
