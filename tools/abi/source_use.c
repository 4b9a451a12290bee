/* What programs' sources and configure scripts rely on beyond the listed facts, and the inline
 * functions that do more than forward. It is compiled as C and as C++, and needs no library. */

#include <rdma/fabric.h>

#if FI_VERSION_LT(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 5)) || \
    !FI_VERSION_GE(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 20)) || \
    !(FI_HMEM && FI_CONTEXT2 && FI_MR_BASIC && FI_MR_VIRT_ADDR && FI_ORDER_ATOMIC_WAW)
#error "the preprocessor must be able to test versions and flags"
#endif

#include <rdma/fi_ext.h>
#include <rdma/fi_profile.h>
#include <rdma/fi_tagged.h>

#ifdef FI_INT128
#error "MPICH compiles other code when FI_INT128 is a macro"
#endif

#include <assert.h>
#include <stdarg.h>

static char last_text[64];
static int log_count;

/* Stand-ins for the library, which record what the headers pass to it. */
int fi_param_set(const struct fi_provider *, const char *, const char *value)
{
    return snprintf(last_text, sizeof(last_text), "%s", value) < 0;
}

int fi_log_enabled(const struct fi_provider *, enum fi_log_level level, enum fi_log_subsys)
{
    errno = EIO;
    return level == FI_LOG_WARN;
}

void fi_log(const struct fi_provider *, enum fi_log_level, enum fi_log_subsys, const char *, int,
            const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_text, sizeof(last_text), format, arguments);
    va_end(arguments);
    errno = EIO;
    log_count++;
}

static int answer_option(struct fid *, int command, void *argument)
{
    struct fi_opt *option = (struct fi_opt *)argument;
    assert(option->level == FI_OPT_DOMAIN && option->optname == FI_OPT_HMEM_DMABUF);
    assert(*option->optlen == sizeof(bool) && *(bool *)option->optval);
    return command;
}

static struct fid_profile the_profile;

static int open_profile(struct fid *, const char *name, uint64_t, void **ops, void *)
{
    *ops = &the_profile.ops;
    return strcmp(name, "fi_profile_ops");
}

static void check_arithmetic(void)
{
    assert(fi_rx_addr(5, 3, 2) == 0xc000000000000005 && fi_rx_addr(5, 0, 0) == 5);
    assert(fi_group_addr(5, 2) == 0x200000005);
    assert(fi_tag_mpi(-1, 2) == (0x200000000 | FI_MPI_IGNORE_TAG));
    assert(fi_tc_dscp_get(fi_tc_dscp_set(46)) == 46 && !fi_tc_dscp_get(FI_TC_LOW_LATENCY));
    assert(fi_hmem_ze_device(1, 2) == 0x10002);
}

static void check_handles(void)
{
    static struct fi_ops ops;
    static struct fid_domain domain;
    ops.size = offsetof(struct fi_ops, ops_set);
    ops.control = answer_option;
    ops.ops_open = open_profile;
    domain.fid.fclass = FI_CLASS_DOMAIN;
    domain.fid.ops = &ops;

    bool value = true;
    size_t size = sizeof(value);
    assert(fi_setopt(&domain.fid, FI_OPT_DOMAIN, FI_OPT_HMEM_DMABUF, &value, size) == FI_SET_OPT);
    assert(fi_getopt(&domain.fid, FI_OPT_DOMAIN, FI_OPT_HMEM_DMABUF, &value, &size) == FI_GET_OPT);
    assert(fi_set_ops(&domain.fid, FI_SET_OPS_HMEM_OVERRIDE, 0, NULL, NULL) == -FI_ENOSYS);
    assert(container_of(&domain.mr, struct fid_domain, mr) == &domain);

    struct fid_profile *profile = NULL;
    assert(fi_profile_open(&domain.fid, 0, &profile, NULL) == 0 && profile == &the_profile);
}

static void check_provider_helpers(void)
{
    assert(!fi_param_set_int(NULL, "a", INT32_MIN) && !strcmp(last_text, "-2147483648"));
    assert(!fi_param_set_size_t(NULL, "a", SIZE_MAX) && !strcmp(last_text, "18446744073709551615"));
    assert(!fi_param_set_bool(NULL, "a", 7) && !strcmp(last_text, "1"));

    errno = EBUSY;
    FI_INFO(NULL, FI_LOG_CORE, "not enabled");
    for (int i = 0; i < 2; i++)
        FI_WARN_ONCE(NULL, FI_LOG_CORE, "errno %d", errno);
    assert(log_count == 1 && errno == EBUSY && !strcmp(last_text, "errno 16"));
}

int main(void)
{
    check_arithmetic();
    check_handles();
    check_provider_helpers();
    return 0;
}
