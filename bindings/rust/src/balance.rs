use crate::lower::{Frame, Space};
use crate::{BalancePolicy, Result, Tensor, TensorMut};

mirror! {
    /// Its tensors are all in host memory.
    RebalanceArgs<'a> => moekern_rebalance_args {
        load: Tensor<'a>,
        groups: usize,
        nodes: usize,
        gpus: usize,
        slot_experts: TensorMut<'a>,
        replica_slots: TensorMut<'a>,
        replica_counts: TensorMut<'a>,
        previous: Tensor<'a>,
        slack: f32,
        policy: BalancePolicy,
    }
}

/// Places experts, and replicas of the busy ones, on GPUs.
pub fn rebalance(args: RebalanceArgs) -> Result<()> {
    let raw = Frame::new(Space::Host).lower(&args)?;
    // SAFETY: the tensors are borrowed host memory, and it is done when it returns.
    unsafe { call!(moekern_rebalance(&raw)) }
}
