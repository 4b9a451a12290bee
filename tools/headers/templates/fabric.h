// Discovery, the attribute structures, flags and the base of every handle. See fabric(7).

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#include <rdma/fi_errno.h>

#ifdef __GNUC__
#define FI_DEPRECATED_FUNC __attribute__((deprecated))
#define FI_DEPRECATED_FIELD __attribute__((deprecated))
#define FI_FORMAT_PRINTF(text, first) __attribute__((__format__(__printf__, text, first)))
#else
#define FI_DEPRECATED_FUNC
#define FI_DEPRECATED_FIELD
#define FI_FORMAT_PRINTF(text, first)
#endif

// Programs written for libfabric 1.x get this from here.
#ifndef container_of
#define container_of(pointer, type, member) ((type *) ((char *) (pointer) - offsetof(type, member)))
#endif

#define FI_VERSION(major, minor) (((major) << 16) | (minor))
#define FI_MAJOR(version) ((version) >> 16)
#define FI_MINOR(version) ((version) & 0xFFFF)
#define FI_VERSION_GE(first, second) ((first) >= (second))
#define FI_VERSION_LT(first, second) ((first) < (second))

// Whether an operation table is long enough to have a slot, and fills it.
#define FI_CHECK_OP(ops, type, slot) ((ops) && (ops)->size > offsetof(type, slot) && (ops)->slot)

@types fabric_values
@types fabric

uint32_t fi_version(void);
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **info);
struct fi_info *fi_dupinfo(const struct fi_info *info);
void fi_freeinfo(struct fi_info *info);
int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
int fi_fabric2(struct fi_info *info, struct fid_fabric **fabric, uint64_t flags, void *context);
int fi_open(uint32_t version, const char *name, void *attr, size_t attr_len, uint64_t flags, struct fid **fid, void *context);
char *fi_tostr(const void *data, enum fi_type datatype);
char *fi_tostr_r(char *buf, size_t len, const void *data, enum fi_type datatype);
int fi_getparams(struct fi_param **params, int *count);
void fi_freeparams(struct fi_param *params);

static inline struct fi_info *fi_allocinfo(void) {
  return fi_dupinfo(NULL);
}

@forward fi_close fi_ops.close
@forward fi_control fi_ops.control
@forward fi_open_ops fi_ops.ops_open
@forward fi_set_ops fi_ops.ops_set optional

static inline int fi_alias(struct fid *fid, struct fid **alias_fid, uint64_t flags) {
  struct fi_alias request = {alias_fid, flags};
  return fi_control(fid, FI_ALIAS, &request);
}

static inline int fi_get_val(struct fid *fid, int name, void *val) {
  struct fi_fid_var request = {name, val};
  return fi_control(fid, FI_GET_VAL, &request);
}

static inline int fi_set_val(struct fid *fid, int name, void *val) {
  struct fi_fid_var request = {name, val};
  return fi_control(fid, FI_SET_VAL, &request);
}

static inline uint32_t fi_tc_dscp_set(uint8_t dscp) {
  return (uint32_t) FI_TC_DSCP | dscp;
}

static inline uint8_t fi_tc_dscp_get(uint32_t tclass) {
  return (uint8_t) (tclass & FI_TC_DSCP ? tclass : 0);
}
