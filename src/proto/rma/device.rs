//! Peers' short reads and atomics on device memory. Their later requests wait meanwhile.

use super::fast_path::atomic_rights;
use crate::abi::FI_REMOTE_READ;
use crate::link::api::Header;
use crate::object::atomic::{Kind, Operation};
use crate::object::remote_access::{RemoteAccess, Update};
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::wire::RemoteSegments;
use crate::sys::bytes::SharedBytes;

/// A request whose answer waits for a device.
pub struct Serving {
    segments: RemoteSegments,
    /// `None` for a read.
    operation: Option<Operation>,
    pub access: RemoteAccess,
}

impl Core {
    /// Takes on a read, or an atomic with its values. False if its memory is all the host's.
    #[cold]
    pub(super) fn serve_on_device(
        &mut self,
        conn: ConnId,
        (header, segments): (&Header, &RemoteSegments),
        atomic: Option<(Operation, [SharedBytes<'_>; 2])>,
    ) -> bool {
        let (operation, mut has_device) = (atomic.map(|it| it.0), false);
        let rights = operation.map_or(FI_REMOTE_READ, atomic_rights);
        let allowed = self.access(conn, segments, rights, |memory, _| {
            has_device |= memory.device().is_some();
            Ok(())
        });
        if let Err(error) = allowed {
            self.refuse(conn, header, error);
            return true;
        }
        if !has_device {
            return false;
        }
        let update = atomic.map(|(operation, values)| {
            let [operand, compare] = values.map(SharedBytes::to_vec);
            Update { operation, operand, compare }
        });
        let fetches = operation.is_none_or(|it| it.kind() != Kind::Write);
        let access = RemoteAccess::new(
            (self.domain.regions(), &self.scope),
            segments.as_slice(),
            (rights, if fetches { segments.len() } else { 0 }),
            update,
        );
        let serving = Serving { segments: segments.clone(), operation, access };
        if serving.access.advance(self.domain.regions()) {
            self.end_serving(conn, header, serving);
        } else {
            self.await_serving(conn, *header, serving);
        }
        true
    }

    /// Answers the request. This waits for it, if it has not ended.
    pub fn end_serving(&mut self, conn: ConnId, header: &Header, serving: Serving) {
        let Serving { segments, operation, access } = serving;
        let found = access.finish(self.domain.regions());
        let bounce = found.map(|found| self.bounces.copy(found[..].into()));
        match (bounce, operation) {
            (Ok(bytes), None) => self.answer_read(conn, header, bytes),
            (Ok(bytes), Some(it)) => self.answer_atomic(conn, (header, &segments), it, bytes),
            (Err(error), _) => self.refuse(conn, header, error),
        }
    }
}
