use super::*;

/// Runs `x` through one ReLU expert that has `matrix` as both up and down.
fn through_twice(matrix: Matrix, x: &mut impl Memory, dtype: DType) -> Result<()> {
    let context = cpu();
    let activation = Activation {
        function: ActivationFunction::Relu,
        ..default()
    };
    let banks = vec![Bank {
        up: matrix,
        down: matrix,
        activation,
        ..default()
    }];
    let layer = Layer::new(&context, LayerOptions { banks, ..default() })?;
    let limits = BatchLimits {
        tokens: 1,
        top_k: 1,
        ..default()
    };
    let workspace = &mut Workspace::new(&context, layer.scratch_size(limits)?)?;
    let args = LayerArgs {
        output: TensorMut::new(x, dtype, &[1, H])?,
        ids: Tensor::new(&[0i32], I32, &[1, 1])?,
        weights: Tensor::new(&[1f32], F32, &[1, 1])?,
        ..default()
    };
    layer.run_in_place(workspace, args, Stream::BLOCKING)
}

/// `first`, and then zeros.
fn row<V: Copy + Default>(first: &[V]) -> [V; H] {
    std::array::from_fn(|i| first.get(i).copied().unwrap_or_default())
}

#[test]
fn eight_bit_and_gguf_weights_run_where_they_lie() -> Result<()> {
    // Every row of each is 0, 4 and zeros.
    let (signed, e4m3) = (row(&[0i8, -2]).repeat(H), row(&[0u8, 0x40]).repeat(H));
    let blocks = [&[0x00, 0x40][..], &row(&[0u8, 2])].concat().repeat(H);
    let int8 = Matrix {
        encoding: Encoding::Int8,
        values: Tensor::new(&signed, I8, &[1, H, H])?,
        scales: Tensor::new(&[-2f32; H], F32, &[1, H, 1])?,
        ..default()
    };
    let mxfp8 = Matrix {
        encoding: Encoding::Mxfp8,
        values: Tensor::new(&e4m3, F8E4M3, &[1, H, H])?,
        scales: Tensor::new(&[128u8; H], F8E8M0, &[1, H, 1])?,
        ..default()
    };
    let gguf = Matrix {
        encoding: Encoding::GgufQ8_0,
        values: Tensor::new(&blocks, U8, &[1, H, H + 2])?,
        ..default()
    };
    let output = |matrix| {
        let mut x = row(&[127f32, 0.25]);
        through_twice(matrix, &mut x, F32).map(|()| x[0])
    };
    for matrix in [int8, mxfp8, gguf] {
        assert!((output(matrix)? - 4.0).abs() < 0.1, "{matrix:?}");
    }
    for matrix in [int8, gguf] {
        let input_dtype = Some(I8); // in steps of 1, 0.25 is 0
        assert_eq!(
            output(Matrix {
                input_dtype,
                ..matrix
            })?,
            0.0
        );
    }
    Ok(())
}

#[test]
#[cfg(feature = "half")]
fn the_types_of_half_are_memory() -> Result<()> {
    macro_rules! check {
        ($type:ty, $dtype:expr) => {
            let value = <$type>::from_f32;
            let weights = Buffer::from_slice(&cpu(), &row(&[value(3.0)]).repeat(H))?;
            let matrix = Tensor::new(&weights, $dtype, &[1, H, H])?.into();
            let mut x = row(&[value(0.5)]).to_vec();
            through_twice(matrix, &mut x, $dtype)?;
            assert_eq!(x, [value(4.5); H]);
        };
    }
    check!(half::bf16, Bf16);
    check!(half::f16, F16);
    Ok(())
}

#[test]
fn kernels_go_no_further_than_asked() -> Result<()> {
    let order = ["portable", "neon", "avx2", "avx512", "avx512_bf16"];
    for (kernels, count) in [
        (Kernels::Portable, 1),
        (Kernels::Avx2, 3),
        (Kernels::Avx512, 5),
    ] {
        let (backend, threads) = (Backend::Cpu, 1);
        let context = Context::new(ContextOptions {
            backend,
            kernels,
            threads,
            ..default()
        })?;
        let name = context.info().kernels.as_str();
        assert!(order[..count].contains(&name), "{kernels:?} gives {name}");
    }
    Ok(())
}
