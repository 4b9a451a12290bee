// Endpoints, their options and untagged messages. See fi_endpoint(3) and fi_msg(3).

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

@types endpoint

@forward fi_passive_ep fi_ops_fabric.passive_ep
@forward fi_endpoint fi_ops_domain.endpoint
@forward fi_scalable_ep fi_ops_domain.scalable_ep
@forward fi_stx_context fi_ops_domain.stx_ctx
@forward fi_srx_context fi_ops_domain.srx_ctx
@forward fi_tx_context fi_ops_ep.tx_ctx
@forward fi_rx_context fi_ops_ep.rx_ctx
@forward fi_tx_size_left fi_ops_ep.tx_size_left
@forward fi_rx_size_left fi_ops_ep.rx_size_left

static inline int fi_endpoint2(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, uint64_t flags, void *context) {
  if (!flags)
    return fi_endpoint(domain, info, ep, context);
  if (!FI_CHECK_OP(domain->ops, struct fi_ops_domain, endpoint2))
    return -FI_ENOSYS;
  return domain->ops->endpoint2(domain, info, ep, flags, context);
}

static inline int fi_ep_bind(struct fid_ep *ep, struct fid *bfid, uint64_t flags) {
  return ep->fid.ops->bind(&ep->fid, bfid, flags);
}

static inline int fi_scalable_ep_bind(struct fid_ep *sep, struct fid *bfid, uint64_t flags) {
  return fi_ep_bind(sep, bfid, flags);
}

static inline int fi_pep_bind(struct fid_pep *pep, struct fid *bfid, uint64_t flags) {
  return pep->fid.ops->bind(&pep->fid, bfid, flags);
}

static inline int fi_enable(struct fid_ep *ep) {
  return fi_control(&ep->fid, FI_ENABLE, NULL);
}

static inline int fi_ep_alias(struct fid_ep *ep, struct fid_ep **alias_ep, uint64_t flags) {
  struct fid *alias_fid;
  int ret = fi_alias(&ep->fid, &alias_fid, flags);
  if (!ret)
    *alias_ep = (struct fid_ep *) alias_fid;
  return ret;
}

static inline ssize_t fi_cancel(fid_t fid, void *context) {
  return ((struct fid_ep *) fid)->ops->cancel(fid, context);
}

// As an extension, fi_setopt and fi_getopt also take a domain, whose table has no slot for them.
static inline int fi_setopt(fid_t fid, int level, int optname, const void *optval, size_t optlen) {
  if (fid->fclass == FI_CLASS_DOMAIN) {
    struct fi_opt request = {level, optname, (void *) (uintptr_t) optval, &optlen};
    return fi_control(fid, FI_SET_OPT, &request);
  }
  return ((struct fid_ep *) fid)->ops->setopt(fid, level, optname, optval, optlen);
}

static inline int fi_getopt(fid_t fid, int level, int optname, void *optval, size_t *optlen) {
  if (fid->fclass == FI_CLASS_DOMAIN) {
    struct fi_opt request = {level, optname, optval, optlen};
    return fi_control(fid, FI_GET_OPT, &request);
  }
  return ((struct fid_ep *) fid)->ops->getopt(fid, level, optname, optval, optlen);
}

@forward fi_recv fi_ops_msg.recv
@forward fi_recvv fi_ops_msg.recvv
@forward fi_recvmsg fi_ops_msg.recvmsg
@forward fi_send fi_ops_msg.send
@forward fi_sendv fi_ops_msg.sendv
@forward fi_sendmsg fi_ops_msg.sendmsg
@forward fi_inject fi_ops_msg.inject
@forward fi_senddata fi_ops_msg.senddata
@forward fi_injectdata fi_ops_msg.injectdata
