/* The precedence table of docs/gpu.md: every scenario, for every setting, through every door. */
#include "gpu.h"

#include <sys/mman.h>

static const struct setting {
	enum fi_hmem_setting id;
	const char *variable;
	int option;
	size_t size;
	/* The default, and the value that bans (or for SYNC_MEMOPS, only differs). */
	int on, off;
	const char *on_text, *off_text;
	bool is_permission;
	enum fi_hmem_iface iface;
} settings[] = {
	{FI_HMEM_SETTING_API_PERMITTED, "FI_HMEM_CUDA_API_PERMITTED", FI_OPT_CUDA_API_PERMITTED,
	 sizeof(bool), 1, 0, "yes", "0", true, FI_HMEM_CUDA},
	{FI_HMEM_SETTING_USE_P2P, "FI_HMEM_P2P", FI_OPT_FI_HMEM_P2P, sizeof(int),
	 FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_DISABLED, "enabled", "Disabled", true, FI_HMEM_CUDA},
	{FI_HMEM_SETTING_USE_DEV_REG_COPY, "FI_HMEM_CUDA_USE_GDRCOPY", FI_OPT_HMEM_DEV_REG_COPY,
	 sizeof(bool), 1, 0, "1", "false", true, FI_HMEM_CUDA},
	{FI_HMEM_SETTING_USE_DMABUF, "FI_HMEM_CUDA_USE_DMABUF", FI_OPT_HMEM_DMABUF, sizeof(bool), 1, 0,
	 "on", "off", true, FI_HMEM_CUDA},
	{FI_HMEM_SETTING_SYNC_MEMOPS, "FI_HMEM_CUDA_SYNC_MEMOPS", FI_OPT_CUDA_SYNC_MEMOPS,
	 sizeof(bool), 1, 0, "1", "0", false, FI_HMEM_CUDA},
	{FI_HMEM_SETTING_API_PERMITTED, "FI_HMEM_ROCR_API_PERMITTED", FI_OPT_ROCR_API_PERMITTED,
	 sizeof(bool), 1, 0, "1", "0", true, FI_HMEM_ROCR},
	{FI_HMEM_SETTING_USE_DMABUF, "FI_HMEM_ROCR_USE_DMABUF", FI_OPT_ROCR_DMABUF, sizeof(bool), 1, 0,
	 "1", "0", true, FI_HMEM_ROCR},
};

/* Values that depend on the setting; any other stands for itself. */
enum { ON = 100, OFF, WITHDRAWN };
enum { ENABLED, REQUIRED, PREFERRED, DISABLED };
enum { DEFAULT = FI_HMEM_ORIGIN_DEFAULT, PROGRAM = FI_HMEM_ORIGIN_PROGRAM, ADMIN = FI_HMEM_ORIGIN_ADMIN };

struct step {
	enum {
		END,
		/* The administrator writes `value`. */
		EXPORT, CONFIGURE, PREFER_FILE, EXPORT_DISABLE_P2P,
		/* The program sets `value`, and the call returns `outcome`. */
		PROCESS, DOMAIN, ENDPOINT, PROCESS_DISABLE_P2P,
		/* The getter gives `value`, and for the process the origin `outcome`. */
		PROCESS_IS, DOMAIN_IS, ENDPOINT_IS, SIBLING_IS, OTHER_DOMAIN_IS,
	} action;
	int value, outcome;
};

#define IS(level, value) {level##_IS, value, 0}
#define ADMIN_WRITES(how, value) {how, value, 0}

static const struct scenario {
	const char *name;
	enum { EVERY_SETTING, PERMISSIONS, ONLY_P2P, ONLY_SYNC } applies_to;
	struct step steps[12];
} scenarios[] = {
	{"defaults", EVERY_SETTING, {{PROCESS_IS, ON, DEFAULT}, IS(DOMAIN, ON), IS(ENDPOINT, ON)}},
	{"the process reaches open domains", EVERY_SETTING,
	 {IS(ENDPOINT, ON), {PROCESS, OFF, 0}, {PROCESS_IS, OFF, PROGRAM}, IS(DOMAIN, OFF),
	  IS(ENDPOINT, OFF), IS(OTHER_DOMAIN, OFF)}},
	{"what is no ban can be withdrawn", EVERY_SETTING,
	 {{PROCESS, ON, 0}, {PROCESS_IS, ON, PROGRAM}, {PROCESS, WITHDRAWN, 0}, {PROCESS_IS, ON, DEFAULT}}},
	{"a domain covers its own endpoints", EVERY_SETTING,
	 {{DOMAIN, OFF, 0}, IS(DOMAIN, OFF), IS(ENDPOINT, OFF), IS(SIBLING, OFF), IS(OTHER_DOMAIN, ON),
	  {PROCESS_IS, ON, DEFAULT}, {DOMAIN, ON, 0}, IS(ENDPOINT, ON)}},
	{"an endpoint covers itself", EVERY_SETTING,
	 {{ENDPOINT, OFF, 0}, IS(ENDPOINT, OFF), IS(SIBLING, ON), IS(DOMAIN, ON), {ENDPOINT, ON, 0},
	  IS(ENDPOINT, ON)}},
	{"the administrator overrides the program", EVERY_SETTING,
	 {ADMIN_WRITES(EXPORT, ON), {PROCESS, OFF, 0}, {PROCESS_IS, ON, ADMIN}, {PROCESS, ON, 0},
	  IS(DOMAIN, ON), {ENDPOINT, OFF, 0}, IS(ENDPOINT, OFF), {DOMAIN, OFF, 0}, IS(DOMAIN, OFF)}},
	{"the file overrides the program", EVERY_SETTING,
	 {ADMIN_WRITES(CONFIGURE, OFF), {PROCESS, ON, 0}, {PROCESS_IS, OFF, ADMIN}, IS(ENDPOINT, OFF)}},
	{"the environment overrides the file", EVERY_SETTING,
	 {ADMIN_WRITES(CONFIGURE, OFF), ADMIN_WRITES(EXPORT, ON), {PROCESS_IS, ON, ADMIN}}},
	{"FI_PREFER_SYSCONFIG swaps them", EVERY_SETTING,
	 {ADMIN_WRITES(CONFIGURE, OFF), ADMIN_WRITES(EXPORT, ON), ADMIN_WRITES(PREFER_FILE, 0),
	  {PROCESS_IS, OFF, ADMIN}}},
	{"the environment is read until a domain opens", EVERY_SETTING,
	 {{PROCESS_IS, ON, DEFAULT}, ADMIN_WRITES(EXPORT, OFF), {PROCESS_IS, OFF, ADMIN}, IS(DOMAIN, OFF),
	  ADMIN_WRITES(EXPORT, ON), {PROCESS_IS, OFF, ADMIN}, IS(OTHER_DOMAIN, OFF)}},

	{"a process-wide ban is never lifted", PERMISSIONS,
	 {{PROCESS, OFF, 0}, {PROCESS, ON, -FI_EPERM}, {PROCESS, WITHDRAWN, -FI_EPERM}, {PROCESS, OFF, 0},
	  {DOMAIN, ON, -FI_EPERM}, {ENDPOINT, ON, -FI_EOPNOTSUPP}, {DOMAIN, OFF, 0}, {ENDPOINT, OFF, 0},
	  {PROCESS_IS, OFF, PROGRAM}, IS(ENDPOINT, OFF)}},
	{"a later ban beats an earlier permission", PERMISSIONS,
	 {{DOMAIN, ON, 0}, {ENDPOINT, ON, 0}, {PROCESS, OFF, 0}, IS(DOMAIN, OFF), IS(ENDPOINT, OFF)}},
	{"the administrator's ban binds everyone", PERMISSIONS,
	 {ADMIN_WRITES(EXPORT, OFF), {PROCESS, ON, 0}, {PROCESS_IS, OFF, ADMIN}, {DOMAIN, ON, -FI_EPERM},
	  {ENDPOINT, ON, -FI_EOPNOTSUPP}, IS(ENDPOINT, OFF)}},
	{"a domain's ban binds its endpoints", PERMISSIONS,
	 {{ENDPOINT, ON, 0}, {DOMAIN, OFF, 0}, IS(ENDPOINT, OFF), {ENDPOINT, ON, -FI_EOPNOTSUPP},
	  {ENDPOINT, OFF, 0}, {DOMAIN, ON, 0}, IS(ENDPOINT, OFF), IS(SIBLING, ON)}},

	{"SYNC_MEMOPS goes either way", ONLY_SYNC,
	 {{PROCESS, OFF, 0}, {DOMAIN, ON, 0}, IS(ENDPOINT, ON), {DOMAIN, OFF, 0}, {ENDPOINT, ON, 0},
	  IS(ENDPOINT, ON), IS(SIBLING, OFF), {PROCESS, ON, 0}, {PROCESS_IS, ON, PROGRAM}, IS(DOMAIN, OFF)}},
	{"the administrator's SYNC_MEMOPS is a default", ONLY_SYNC,
	 {ADMIN_WRITES(EXPORT, OFF), {DOMAIN, ON, 0}, IS(DOMAIN, ON), IS(OTHER_DOMAIN, OFF)}},

	{"required and preferred are defaults", ONLY_P2P,
	 {{PROCESS, REQUIRED, 0}, IS(ENDPOINT, REQUIRED), {DOMAIN, PREFERRED, 0}, IS(ENDPOINT, PREFERRED),
	  {ENDPOINT, ENABLED, 0}, IS(ENDPOINT, ENABLED), {ENDPOINT, REQUIRED, 0}, {PROCESS, PREFERRED, 0},
	  {PROCESS_IS, PREFERRED, PROGRAM}, IS(ENDPOINT, REQUIRED)}},
	{"disabled refuses the other three", ONLY_P2P,
	 {{PROCESS, DISABLED, 0}, {PROCESS, REQUIRED, -FI_EPERM}, {DOMAIN, PREFERRED, -FI_EPERM},
	  {ENDPOINT, REQUIRED, -FI_EOPNOTSUPP}, {PROCESS_DISABLE_P2P, 0, -FI_EPERM}}},
	{"there is no fifth value", ONLY_P2P,
	 {{PROCESS, 4, -FI_EINVAL}, {DOMAIN, 4, -FI_EINVAL}, {ENDPOINT, -1, -FI_EINVAL}, IS(ENDPOINT, ON)}},
	{"an exported FI_HMEM_DISABLE_P2P wins", ONLY_P2P,
	 {ADMIN_WRITES(EXPORT_DISABLE_P2P, 1), ADMIN_WRITES(EXPORT, ON), {PROCESS, REQUIRED, 0},
	  {PROCESS_IS, DISABLED, ADMIN}}},
	{"a false one chooses nothing", ONLY_P2P,
	 {ADMIN_WRITES(EXPORT_DISABLE_P2P, 0), {PROCESS, PREFERRED, 0}, {PROCESS_IS, PREFERRED, PROGRAM}}},
	{"the program's FI_HMEM_DISABLE_P2P is a ban", ONLY_P2P,
	 {{PROCESS_DISABLE_P2P, 1, 0}, {PROCESS_IS, DISABLED, PROGRAM}, {PROCESS, ENABLED, -FI_EPERM},
	  {PROCESS_DISABLE_P2P, 0, -FI_EPERM}, IS(DOMAIN, DISABLED)}},
	{"which the administrator overrides", ONLY_P2P,
	 {ADMIN_WRITES(EXPORT, ON), {PROCESS_DISABLE_P2P, 1, 0}, {PROCESS_IS, ENABLED, ADMIN}}},
};

/* With ours, the process is set by fi_open("hmem"); with the others, by fi_param_set. */
enum door { OUR_SETOPT, SET_VAL, LIBFABRICS_SETOPT, DOORS };

struct trial {
	const struct scenario *scenario;
	const struct setting *setting;
	enum door door;
	struct node *node;
};

/* Objects open when a step first needs them. */
static struct fid *object_for(struct trial *trial, int action)
{
	if (action == OTHER_DOMAIN_IS)
		return &OPEN_NODE(.disabled = true)->domain->fid;
	if (!trial->node)
		trial->node = OPEN_NODE(.disabled = trial->door == SET_VAL);
	if (action == SIBLING_IS)
		return &OPEN_NODE(.domain_of = trial->node)->ep->fid;
	return action == DOMAIN || action == DOMAIN_IS ? &trial->node->domain->fid : &trial->node->ep->fid;
}

union option {
	bool flag;
	int number;
};

static int set_option(const struct trial *trial, struct fid *object, int value)
{
	const struct setting *setting = trial->setting;
	bool is_flag = setting->size == sizeof(bool);
	union option option = is_flag ? (union option){.flag = value} : (union option){.number = value};
	if (trial->door == OUR_SETOPT)
		return is_flag ? set_flag(object, setting->option, value) : set_p2p(object, value);
	if (trial->door == SET_VAL)
		return fi_set_val(object, setting->option, &option);
	/* What libfabric's inline function does with any fid. */
	struct fid_ep *ep = (struct fid_ep *)object;
	return ep->ops->setopt(object, FI_OPT_ENDPOINT, setting->option, &option, setting->size);
}

static int get_option(const struct trial *trial, struct fid *object)
{
	int name = trial->setting->option;
	int level = object->fclass == FI_CLASS_DOMAIN ? FI_OPT_DOMAIN : FI_OPT_ENDPOINT;
	union option option = {.number = -1};
	size_t len = sizeof option;
	if (trial->door == OUR_SETOPT)
		OK(fi_getopt(object, level, name, &option, &len));
	else if (trial->door == SET_VAL)
		OK(fi_get_val(object, name, &option));
	else
		OK(((struct fid_ep *)object)->ops->getopt(object, FI_OPT_ENDPOINT, name, &option, &len));
	CHECK(trial->door == SET_VAL || len == trial->setting->size);
	return trial->setting->size == sizeof(bool) ? option.flag : option.number;
}

static const char *text_of(const struct setting *setting, int value)
{
	static const char *const modes[] = {"enabled", "required", "preferred", "disabled", "fifth"};
	return value == ON ? setting->on_text : value == OFF ? setting->off_text :
	       value == WITHDRAWN ? NULL : modes[value];
}

static void configure(const char *variable, const char *text)
{
	char path[32];
	int file = memfd_create("libfabric.conf", 0);
	dprintf(file, "%s=%s\n", variable, text);
	snprintf(path, sizeof path, "/proc/self/fd/%d", file);
	setenv("FI_CONFIG_FILE", path, 1);
}

static void check_process(const struct setting *setting, int value, int expected_origin)
{
	struct fid_hmem *hmem = open_hmem();
	enum fi_hmem_origin origin;
	int got;
	OK(fi_hmem_get_attr(hmem, setting->iface, setting->id, &got, &origin));
	CHECK_EQ(got, value);
	CHECK_EQ(origin, expected_origin);
	OK(fi_close(&hmem->fid));
}

static int set_process(const struct trial *trial, const struct step *step, int value)
{
	if (trial->door != OUR_SETOPT || step->value == WITHDRAWN)
		return fi_param_set(NULL, trial->setting->variable, text_of(trial->setting, step->value));
	struct fid_hmem *hmem = open_hmem();
	int result = fi_hmem_set_attr(hmem, trial->setting->iface, trial->setting->id, value);
	OK(fi_close(&hmem->fid));
	return result;
}

static void take_step(struct trial *trial, const struct step *step)
{
	const struct setting *setting = trial->setting;
	int value = step->value == ON ? setting->on : step->value == OFF ? setting->off : step->value;
	switch (step->action) {
	case EXPORT: setenv(setting->variable, text_of(setting, step->value), 1); break;
	case CONFIGURE: configure(setting->variable, text_of(setting, step->value)); break;
	case PREFER_FILE: setenv("FI_PREFER_SYSCONFIG", "1", 1); break;
	case EXPORT_DISABLE_P2P: setenv("FI_HMEM_DISABLE_P2P", value ? "1" : "0", 1); break;
	case PROCESS: RETURNS(set_process(trial, step, value), step->outcome); break;
	case PROCESS_DISABLE_P2P:
		RETURNS(fi_param_set_bool(NULL, "hmem_disable_p2p", value), step->outcome);
		break;
	case DOMAIN:
	case ENDPOINT:
		RETURNS(set_option(trial, object_for(trial, step->action), value), step->outcome);
		break;
	case PROCESS_IS: check_process(setting, value, step->outcome); break;
	default: CHECK_EQ(get_option(trial, object_for(trial, step->action)), value);
	}
}

static void run_trial(struct peer parent, void *argument)
{
	struct trial *trial = argument;
	(void)parent;
	for (const struct step *step = trial->scenario->steps; step->action != END; step++) {
		note("\"%s\", %s, door %d, step %td", trial->scenario->name, trial->setting->variable,
		     trial->door, step - trial->scenario->steps + 1);
		take_step(trial, step);
	}
	CHECK_RECORD(calls_of("cuInit") == 0);
}

static bool applies(const struct scenario *scenario, const struct setting *setting)
{
	switch (scenario->applies_to) {
	case PERMISSIONS: return setting->is_permission;
	case ONLY_SYNC: return !setting->is_permission;
	case ONLY_P2P: return setting->id == FI_HMEM_SETTING_USE_P2P;
	default: return true;
	}
}

/* Each trial has a process of its own, because a ban cannot be undone. */
TEST(table, .once = true, .seconds = 60)
{
	for (size_t i = 0; i < COUNT_OF(scenarios); i++)
		for (size_t j = 0; j < COUNT_OF(settings); j++)
			for (enum door door = 0; door < DOORS && applies(&scenarios[i], &settings[j]); door++) {
				struct trial trial = {&scenarios[i], &settings[j], door, NULL};
				join_peer(start_peer(run_trial, &trial));
			}
}

TEST(an_overridden_setting_is_logged, .once = true)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	setenv("FI_HMEM_CUDA_API_PERMITTED", "1", 1);
	setenv("FI_HMEM_DISABLE_P2P", "1", 1);
	capture_stderr();
	OK(fi_param_set_bool(NULL, "hmem_cuda_api_permitted", false));
	OK(fi_param_set(NULL, "hmem_p2p", "required"));
	const char *log = captured_stderr();
	CHECK_CONTAINS(log, "FI_HMEM_CUDA_API_PERMITTED=\"0\" is overridden");
	CHECK_CONTAINS(log, "overridden by FI_HMEM_DISABLE_P2P=1, set by the environment");
}

TEST(the_handle_refuses_bad_arguments, .once = true)
{
	const enum fi_hmem_setting api = FI_HMEM_SETTING_API_PERMITTED;
	struct fid_hmem *hmem = open_hmem();
	struct fi_hmem_caps caps = {.size = sizeof caps};
	struct fid *fid;
	int value;

	OK(fi_param_set(NULL, "log_level", "warn"));
	capture_stderr();
	for (enum fi_hmem_iface iface = FI_HMEM_ZE; iface <= FI_HMEM_SYNAPSEAI; iface++) {
		RETURNS(fi_hmem_set_attr(hmem, iface, api, 0), -FI_ENOSYS);
		RETURNS(fi_hmem_get_attr(hmem, iface, api, &value, NULL), -FI_ENOSYS);
		RETURNS(fi_hmem_query(hmem, iface, &caps), -FI_ENOSYS);
	}
	CHECK_CONTAINS(captured_stderr(), "FI_HMEM_ZE is not supported");
	RETURNS(fi_hmem_set_attr(hmem, FI_HMEM_ROCR, FI_HMEM_SETTING_SYNC_MEMOPS, 0), -FI_EOPNOTSUPP);
	RETURNS(fi_hmem_set_attr(hmem, FI_HMEM_SYSTEM, api, 0), -FI_EINVAL);
	RETURNS(fi_hmem_set_attr(hmem, 99, api, 0), -FI_EINVAL);
	RETURNS(fi_hmem_set_attr(hmem, FI_HMEM_CUDA, 99, 0), -FI_EINVAL);
	RETURNS(fi_hmem_set_attr(hmem, FI_HMEM_CUDA, api, 2), -FI_EINVAL);
	RETURNS(fi_param_set(NULL, "hmem_cuda_api_permitted", "perhaps"), -FI_EINVAL);
	RETURNS(fi_hmem_get_attr(hmem, FI_HMEM_CUDA, api, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_hmem_query(hmem, FI_HMEM_CUDA, NULL), -FI_EINVAL);
	RETURNS(fi_hmem_query(hmem, FI_HMEM_CUDA, &(struct fi_hmem_caps){0}), -FI_EINVAL);
	RETURNS(fi_open(FI_VERSION(2, 0), "hmem", NULL, 0, 1, &fid, NULL), -FI_EBADFLAGS);
	RETURNS(fi_open(FI_VERSION(2, 0), "hmem", &value, sizeof value, 0, &fid, NULL), -FI_EINVAL);
	OK(fi_hmem_get_attr(hmem, FI_HMEM_CUDA, api, &value, NULL));
	CHECK_EQ(value, 1);
	OK(fi_close(&hmem->fid));
}

TEST(options_refuse_bad_arguments)
{
	const int api = FI_OPT_CUDA_API_PERMITTED;
	struct node *node = OPEN_NODE();
	struct fid *objects[] = {[FI_OPT_ENDPOINT] = &node->ep->fid, [FI_OPT_DOMAIN] = &node->domain->fid};
	for (int level = 0; level < 2; level++) {
		int value = 0;
		size_t len = 1;
		RETURNS(fi_setopt(objects[level], level, api, &value, sizeof value), -FI_EINVAL);
		RETURNS(fi_setopt(objects[level], level, api, NULL, sizeof(bool)), -FI_EINVAL);
		RETURNS(fi_setopt(objects[level], 7, api, &value, sizeof(bool)), -FI_ENOPROTOOPT);
		RETURNS(fi_setopt(objects[level], level, 999, &value, sizeof value), -FI_ENOPROTOOPT);
		RETURNS(fi_getopt(objects[level], level, 999, &value, &len), -FI_ENOPROTOOPT);
		RETURNS(fi_getopt(objects[level], level, api, &value, NULL), -FI_EINVAL);
		RETURNS(fi_getopt(objects[level], level, FI_OPT_FI_HMEM_P2P, &value, &len), -FI_ETOOSMALL);
		CHECK_EQ(len, sizeof(int));
	}

	/* libfabric's inline functions land in the slots that open endpoints and queues. */
	struct fid_ep *as_endpoint = (struct fid_ep *)node->domain, *ep;
	size_t size = 0, len = sizeof size;
	RETURNS(as_endpoint->ops->setopt(objects[1], 0, FI_OPT_MIN_MULTI_RECV, &size, len), -FI_ENOPROTOOPT);
	RETURNS(as_endpoint->ops->getopt(objects[1], 0, FI_OPT_MAX_MSG_SIZE, &size, &len), -FI_ENOPROTOOPT);
	RETURNS(fi_endpoint(node->domain, NULL, &ep, NULL), -FI_EINVAL);
}
