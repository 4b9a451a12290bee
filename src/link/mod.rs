//! Links move frames to a peer, reliably and in order.
