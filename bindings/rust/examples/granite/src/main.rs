//! Runs one layer of granite on the CPU, from the mapped pages of its checkpoint.

mod description;

use moekern::{
    Backend, BatchLimits, Context, ContextOptions, Layer, LayerArgs, Stream, TensorMut, Workspace,
};
use serde_json::Value;
use std::{env, error::Error, fs, io, process::ExitCode};

const USAGE: &str =
    "usage: moekern inspect MODEL --layer N --json | granite SAFETENSORS INPUT OUTPUT
INPUT and OUTPUT are files of bare rows, in the layer's dtype.";

fn run() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = env::args().skip(1).collect();
    let [checkpoint, input, output] = paths.try_into().map_err(|_| USAGE)?;
    let about = |path: &str, reason: io::Error| format!("{path}: {reason}");
    let model: Value = serde_json::from_reader(io::stdin().lock())
        .map_err(|reason| format!("the standard input is not JSON: {reason}\n{USAGE}"))?;
    let described = &model["layers"][0];

    let file = fs::File::open(&checkpoint).map_err(|reason| about(&checkpoint, reason))?;
    // SAFETY: nobody may change the checkpoint while this runs.
    let pages = unsafe { memmap2::Mmap::map(&file) }?;
    let context = Context::new(ContextOptions {
        backend: Backend::Cpu,
        ..Default::default()
    })?;
    // Dropping the layer unmaps the file.
    let layer = Layer::owning(&context, pages, |pages| {
        description::options(described, pages)
    })?;

    let dtype = description::dtype(&described["dtype"])?;
    let hidden = description::count(&described["hidden"]);
    let mut rows = fs::read(&input).map_err(|reason| about(&input, reason))?;
    let row = hidden * dtype.size();
    if rows.len() % row != 0 {
        return Err(format!("{input} must hold whole rows of {row} bytes").into());
    }
    let tokens = rows.len() / row;
    let bytes = layer.scratch_size(BatchLimits {
        tokens,
        ..Default::default()
    })?;
    let args = LayerArgs {
        output: TensorMut::new(&mut rows, dtype, &[tokens, hidden])?,
        ..Default::default()
    };
    layer.run_in_place(
        &mut Workspace::new(&context, bytes)?,
        args,
        Stream::BLOCKING,
    )?;
    fs::write(&output, rows).map_err(|reason| about(&output, reason))?;
    println!(
        "layer {} ran {tokens} tokens on {}",
        described["layer"],
        context.info().name
    );
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("granite: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
