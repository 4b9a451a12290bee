//! An endpoint and its operations, as the domain's triggers see them.

use std::sync::Arc;

use super::Endpoint;
use crate::error::Error;
use crate::object::progress::Side;
use crate::object::trigger::{Deed, Pending, Target};
use crate::proto::triggered::{Request, TriggeredOp};

struct Posted {
    endpoint: Arc<Endpoint>,
    call: TriggeredOp,
}

impl Endpoint {
    /// What starts `call` here.
    pub fn deed(self: &Arc<Self>, call: TriggeredOp) -> Deed {
        Deed::Transfer(self.clone(), Box::new(Posted { endpoint: self.clone(), call }))
    }
}

impl Target for Endpoint {
    fn drive(&self) -> (bool, bool) {
        let driven = self.post(|engine| Ok((engine.progress(), engine.transmits_under_way() > 0)));
        driven.unwrap_or_default()
    }
}

impl Pending for Posted {
    fn side(&self) -> Side {
        match &self.call.request {
            Request::Transmit(request, _) => Side::Transmit(request.ctx),
            Request::Receive(recv, _) => Side::Receive(recv.ctx),
        }
    }

    fn context(&self) -> usize {
        match &self.call.request {
            Request::Transmit(request, _) => request.context,
            Request::Receive(recv, _) => recv.context,
        }
    }

    fn start(&self) -> bool {
        self.endpoint.post(|engine| engine.start_triggered(&self.call)) != Err(Error::AGAIN)
    }

    fn fail(&self, error: Error) {
        // An endpoint that has closed has nobody to tell.
        let _ = self.endpoint.post(|engine| {
            engine.core.fail_triggered(&self.call, error);
            Ok(())
        });
    }
}
