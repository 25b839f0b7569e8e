//! Runs a bf16 layer on the CPU, and on a GPU if there is one: blocking, from threads that share
//! it, and enqueued on raw pointers as a server with cudarc would.

use moekern::DType::Bf16;
use moekern::{
    Backend, Bank, BatchLimits, Buffer, Context, ContextOptions, Layer, LayerArgs, LayerOptions,
    Result, Routing, Status, Stream, Tensor, TensorMut, Workspace,
};
use std::thread;

const EXPERTS: usize = 8;
const HIDDEN: usize = 256;
const WIDTH: usize = 128;
const TOKENS: usize = 8;

/// Made-up bf16 values in (-limit, limit).
fn noise(mut state: u32, count: usize, limit: f32) -> Vec<u16> {
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        ((state as i32 as f32 / i32::MAX as f32 * limit).to_bits() >> 16) as u16
    };
    (0..count).map(next).collect()
}

fn workspace_for(context: &Context, layer: &Layer, tokens: usize) -> Result<Workspace> {
    let limits = BatchLimits {
        tokens,
        ..Default::default()
    };
    Workspace::new(context, layer.scratch_size(limits)?)
}

fn run_blocking(context: &Context, layer: &Layer, rows: &[u16]) -> Result<Vec<u16>> {
    let shape = [rows.len() / HIDDEN, HIDDEN];
    let mut workspace = workspace_for(context, layer, shape[0])?;
    let x = Buffer::from_slice(context, rows)?;
    let mut y = Buffer::zeroed(context, x.bytes())?;
    let args = LayerArgs {
        input: Tensor::new(&x, Bf16, &shape)?,
        output: TensorMut::new(&mut y, Bf16, &shape)?,
        ..Default::default()
    };
    layer.run(&mut workspace, args, Stream::BLOCKING)?;
    let mut output = vec![0; rows.len()];
    y.read(&mut output)?;
    Ok(output)
}

fn run_enqueued(context: &Context, layer: &Layer, rows: &[u16]) -> Result<Vec<u16>> {
    let shape = [rows.len() / HIDDEN, HIDDEN];
    let mut workspace = workspace_for(context, layer, shape[0])?;
    let x = Buffer::from_slice(context, rows)?;
    let y = Buffer::zeroed(context, x.bytes())?;
    let default_stream = std::ptr::null_mut::<()>();
    // SAFETY: the buffers have that shape, and nothing is dropped or touched before the wait.
    unsafe {
        let args = LayerArgs {
            input: Tensor::from_raw(x.address(), Bf16, &shape)?,
            output: TensorMut::from_raw(y.address(), Bf16, &shape)?,
            ..Default::default()
        };
        let enqueued = layer.run(&mut workspace, args, Stream::from_raw(default_stream));
        enqueued.and(context.synchronize(Stream::from_raw(default_stream)))?;
    }
    let mut output = vec![0; rows.len()];
    y.read(&mut output)?;
    Ok(output)
}

fn demonstrate(context: &Context) -> Result<Vec<f32>> {
    let matrix = WIDTH * HIDDEN;
    let gate_up = Buffer::from_slice(context, &noise(1, EXPERTS * 2 * matrix, 0.1))?;
    let down = Buffer::from_slice(context, &noise(2, EXPERTS * matrix, 0.1))?;
    let router = Buffer::from_slice(context, &noise(3, EXPERTS * HIDDEN, 0.1))?;

    // Checkpoints fuse gate and up, which become two views of one tensor.
    let fused = Tensor::new(&gate_up, Bf16, &[EXPERTS, 2 * WIDTH, HIDDEN])?;
    let half = |offset| fused.view(offset, &[EXPERTS, WIDTH, HIDDEN], &[2 * matrix, HIDDEN, 1]);
    let options = LayerOptions {
        banks: vec![Bank {
            gate: Some(half(0)?.into()),
            up: half(matrix)?.into(),
            down: Tensor::new(&down, Bf16, &[EXPERTS, HIDDEN, WIDTH])?.into(),
            ..Default::default()
        }],
        routing: Some(Routing {
            top_k: 2,
            ..Default::default()
        }),
        router: Some(Tensor::new(&router, Bf16, &[EXPERTS, HIDDEN])?.into()),
        ..Default::default()
    };
    let layer = &Layer::new(context, options)?;

    let x = noise(4, TOKENS * HIDDEN, 1.0);
    let batch = run_blocking(context, layer, &x)?;
    let alone = thread::scope(|scope| {
        let spawn = |row| scope.spawn(move || run_blocking(context, layer, row));
        let threads: Vec<_> = x.chunks(HIDDEN).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect::<Result<Vec<_>>>()
    })?;
    assert_eq!(alone.concat(), batch);
    assert_eq!(run_enqueued(context, layer, &x)?, batch);

    let info = context.info();
    println!(
        "{} ({}): {TOKENS} tokens have the same bits in a batch, alone on threads, and enqueued",
        info.name, info.kernels
    );
    Ok(batch
        .iter()
        .map(|&bits| f32::from_bits(u32::from(bits) << 16))
        .collect())
}

fn main() -> Result<()> {
    let open = |backend| {
        Context::new(ContextOptions {
            backend,
            ..Default::default()
        })
    };
    let on_cpu = demonstrate(&open(Backend::Cpu)?)?;
    let norm = on_cpu.iter().map(|y| y * y).sum::<f32>().sqrt();
    assert!(norm > 0.0);
    match open(Backend::Cuda) {
        Err(error) if error.status == Status::Unavailable => println!("no GPU: {error}"),
        gpu => {
            let on_gpu = demonstrate(&gpu?)?;
            let squares = on_gpu.iter().zip(&on_cpu).map(|(a, b)| (a - b).powi(2));
            let difference = squares.sum::<f32>().sqrt() / norm;
            println!("the GPU differs from the CPU by {:.3}%", 100.0 * difference);
            assert!(
                difference < 0.009,
                "each is within 0.45% of exact arithmetic"
            );
        }
    }
    Ok(())
}
