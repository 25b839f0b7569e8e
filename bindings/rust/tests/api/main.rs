//! The safe layer against the real library, on the CPU unless a test says otherwise.

mod exchange;
mod formats;
mod layer;
mod memory;
mod stages;

use moekern::{DType::*, *};

const E: usize = 4;
const H: usize = 32;
const I: usize = 16;
const T: usize = 3;
const K: usize = 2;
const IDS: [i32; T * K] = [0, 3, 2, 1, 3, -1];
const WEIGHTS: [f32; T * K] = [0.75, 0.25, 0.5, 0.5, 1.0, 9.0];

fn default<D: Default>() -> D {
    D::default()
}

fn cpu() -> Context {
    Context::new(ContextOptions {
        backend: Backend::Cpu,
        threads: 2,
        ..default()
    })
    .unwrap()
}

fn wave(step: f32, count: usize) -> Vec<f32> {
    (0..count)
        .map(|i| (step * (i * i % 97) as f32).sin() / 2.0)
        .collect()
}

#[track_caller]
fn assert_refused<V: std::fmt::Debug>(result: Result<V>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.status, Status::InvalidArgument, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

struct Model {
    gate: Vec<f32>,
    up: Vec<f32>,
    down: Vec<f32>,
    x: Vec<f32>,
}

impl Model {
    fn new() -> Self {
        let [gate, up, down] = [0.3, 0.7, 1.1].map(|step| wave(step, E * I * H));
        Self {
            gate,
            up,
            down,
            x: wave(1.9, T * H),
        }
    }

    fn bank(&self, experts: std::ops::Range<usize>) -> Result<Bank<'_>> {
        let (first, count) = (experts.start * I * H, experts.len());
        Ok(Bank {
            gate: Some(Tensor::new(&self.gate[first..], F32, &[count, I, H])?.into()),
            up: Tensor::new(&self.up[first..], F32, &[count, I, H])?.into(),
            down: Tensor::new(&self.down[first..], F32, &[count, H, I])?.into(),
            ..default()
        })
    }

    fn layer(&self, context: &Context) -> Result<Layer<'_>> {
        Layer::new(
            context,
            LayerOptions {
                banks: vec![self.bank(0..E)?],
                ..default()
            },
        )
    }

    fn args<'a>(&'a self, y: &'a mut [f32]) -> Result<LayerArgs<'a>> {
        Ok(LayerArgs {
            input: Tensor::new(&self.x, F32, &[T, H])?,
            output: TensorMut::new(y, F32, &[T, H])?,
            ids: Tensor::new(&IDS, I32, &[T, K])?,
            weights: Tensor::new(&WEIGHTS, F32, &[T, K])?,
            ..default()
        })
    }

    /// Compares with the definition, for `IDS` and `WEIGHTS`.
    #[track_caller]
    fn assert_gives(&self, y: &[f32]) {
        let product = |all: &[f32], expert: usize, x: &[f32]| -> Vec<f32> {
            let rows = all[expert * I * H..][..I * H].chunks(x.len());
            rows.map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum())
                .collect()
        };
        let mut expected = [0.0; T * H];
        for (route, &id) in IDS.iter().enumerate().filter(|(_, id)| **id >= 0) {
            let (expert, row) = (id as usize, route / K * H);
            let x = &self.x[row..][..H];
            let gate = product(&self.gate, expert, x).into_iter();
            let both = gate.zip(product(&self.up, expert, x));
            let inner: Vec<_> = both.map(|(g, u)| g / (1.0 + (-g).exp()) * u).collect();
            for (sum, value) in expected[row..]
                .iter_mut()
                .zip(product(&self.down, expert, &inner))
            {
                *sum += WEIGHTS[route] * value;
            }
        }
        let close = expected.iter().zip(y).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(close, "{y:?} is not {expected:?}");
    }
}

#[test]
fn the_crate_has_the_version_of_the_library() -> Result<()> {
    let (major, minor, patch) = version()?;
    assert_eq!(
        format!("{major}.{minor}.{patch}"),
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}

#[test]
fn the_library_describes_itself() -> Result<()> {
    let info = describe_library()?;
    let with_cuda = info.cuda_version > 0;
    let both = [Backend::Cpu, Backend::Cuda];
    assert_eq!(info.backends, both[..1 + usize::from(with_cuda)]);
    assert_eq!(info.gpu_architectures.is_empty(), !with_cuda);
    let on_gpu = Context::new(default())?.info().backend == Backend::Cuda;
    assert!(info.gpus > 0 || !on_gpu);
    Ok(())
}

#[test]
fn every_status_has_a_variant() -> Result<()> {
    let name = sys::functions()?.moekern_status_name;
    // SAFETY: it gives a static string for any number.
    let name = |status| unsafe { std::ffi::CStr::from_ptr(name(status)) };
    for status in 1..100 {
        assert_eq!(Status::from_raw(status).is_some(), name(status) != name(-1));
    }
    assert_eq!(Status::InvalidArgument.name()?, "invalid argument");
    Ok(())
}

#[test]
fn constants_are_read_from_their_names() {
    assert_eq!("MOEKERN_ENCODING_GGUF_Q8_0".parse(), Ok(Encoding::GgufQ8_0));
    assert_refused("SOFTMAX".parse::<Score>(), "one of MOEKERN_SCORE_SOFTMAX, ");
}

#[test]
fn handles_and_tensors_cross_threads() {
    fn shareable<S: Send + Sync>() {}
    shareable::<(
        Context,
        Buffer,
        Workspace,
        Layer,
        Exchange,
        LayerArgs,
        Error,
    )>();
    let context = cpu();
    assert_eq!(
        std::thread::spawn(move || context.info().workers)
            .join()
            .unwrap(),
        2
    );
}
