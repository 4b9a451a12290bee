// Profiling variables and events. See fi_profile(3).

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

@types profile

static inline int fi_profile_open(struct fid *fid, uint64_t flags, struct fid_profile **profile, void *context) {
  // A provider answers with the address of the handle's `ops` field.
  void *ops_field;
  int ret = fi_open_ops(fid, "fi_profile_ops", flags, &ops_field, context);
  if (!ret)
    *profile = (struct fid_profile *) (void *) ((char *) ops_field - offsetof(struct fid_profile, ops));
  return ret;
}

static inline int fi_profile_close(struct fid_profile *profile) {
  return fi_close(&profile->fid);
}

static inline ssize_t fi_profile_read_u64(struct fid_profile *profile, uint32_t var_id, uint64_t *data) {
  size_t size = sizeof(*data);
  return profile->ops->read_var(profile, var_id, data, &size);
}

@forward fi_profile_reset fi_profile_ops.reset
@forward fi_profile_query_vars fi_profile_ops.query_vars
@forward fi_profile_query_events fi_profile_ops.query_events
@forward fi_profile_start_reads fi_profile_ops.start_reads
@forward fi_profile_end_reads fi_profile_ops.end_reads
@forward fi_profile_register_callback fi_profile_ops.reg_callback
