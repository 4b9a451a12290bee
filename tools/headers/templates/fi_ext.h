// Importing objects into the library, and Weft's extensions. See weft(7).

#include <stdbool.h>

#include <rdma/fabric.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

@types ext

static inline int fi_export_fid(struct fid *fid, uint64_t flags, struct fid **expfid, void *context) {
  struct fi_fid_export request = {expfid, flags, context};
  return fi_control(fid, FI_EXPORT_FID, &request);
}

static inline int fi_import_fid(struct fid *fid, struct fid *expfid, uint64_t flags) {
  return fid->ops->bind(fid, expfid, flags);
}

// The import outlives the handle that it was made through.
static inline int fi_import(uint32_t version, const char *name, void *attr, size_t attr_len, uint64_t flags, struct fid *fid, void *context) {
  struct fid *importer;
  int ret = fi_open(version, name, attr, attr_len, flags, &importer, context);
  if (ret)
    return ret;
  ret = fi_import_fid(importer, fid, flags);
  fi_close(importer);
  return ret;
}

static inline int fi_import_log(uint32_t version, uint64_t flags, struct fid_logging *log_fid) {
  log_fid->fid.fclass = FI_CLASS_LOG;
  log_fid->ops->size = sizeof(struct fi_ops_log);
  return fi_import(version, "logging", NULL, 0, flags, &log_fid->fid, log_fid);
}

// Extensions: the process-wide settings for device memory. See fi_hmem(3).
@forward fi_hmem_set_attr fi_ops_hmem.set_attr
@forward fi_hmem_get_attr fi_ops_hmem.get_attr
@forward fi_hmem_query fi_ops_hmem.query

// An extension: fi_join_collective with a hint. See fi_join_collective_hinted(3).
static inline int fi_join_collective_hinted(struct fid_ep *ep, fi_addr_t coll_addr, const struct fid_av_set *set, uint64_t flags, uint64_t *collectives, struct fid_mc **mc, void *context) {
  struct fi_join_hint request = {{set, coll_addr}, flags | FI_COLLECTIVE, collectives, mc, context};
  return fi_control(&ep->fid, FI_JOIN_HINTED, &request);
}
