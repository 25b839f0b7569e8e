use crate::lower::{Frame, Lower, Space};
use crate::sys::{MOEKERN_MAX_RANK, moekern_tensor};
use crate::{DType, Error, Memory, Result};
use std::marker::PhantomData;

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E8M0 | Self::I8 | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }
}

/// A view that is known to lie within its memory. The library checks all else.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct View {
    pub raw: moekern_tensor,
    /// From the first element to the end of the last.
    pub bytes: usize,
    /// None if it has no memory, or if the caller vouches for it.
    pub space: Option<Space>,
}

// SAFETY: it is only a description. The tensor that holds it borrows plain numbers.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

/// The elements that a view spans, or None on overflow. Valid strides never span fewer than dense
/// ones, so the larger of the two is right whichever way the library reads them.
fn span(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let dense = shape.iter().try_fold(1usize, |n, &s| n.checked_mul(s))?;
    let mut sides = shape.iter().zip(strides);
    let strided = sides.try_fold(1usize, |n, (side, &stride)| {
        n.checked_add((side - 1).checked_mul(stride)?)
    })?;
    Some(dense.max(strided))
}

impl View {
    fn dense(
        (data, bytes, space): (*mut u8, usize, Option<Space>),
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let raw = moekern_tensor {
            data: data.cast(),
            dtype: dtype as _,
            ..Default::default()
        };
        Self { raw, bytes, space }.part(0, shape, &[])
    }

    fn part(mut self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let Some(dtype) = DType::from_raw(self.raw.dtype) else {
            return Err(Error::invalid("an absent tensor has no views".into()));
        };
        if shape.len() > MOEKERN_MAX_RANK || ![0, shape.len()].contains(&strides.len()) {
            return Err(Error::invalid(format!(
                "shape is {shape:?} and strides {strides:?}, but must be at most \
                 {MOEKERN_MAX_RANK} sides with a stride for each or for none"
            )));
        }
        let room = self.bytes / dtype.size();
        let fits = |&span: &usize| offset <= room && span <= room - offset;
        let Some(span) = span(shape, strides).filter(fits) else {
            return Err(Error::invalid(format!(
                "shape is {shape:?} with strides {strides:?} from element {offset}, but must fit \
                 in the memory's {room} elements of {dtype:?}"
            )));
        };
        let padded = |sides: &[usize]| std::array::from_fn(|i| *sides.get(i).unwrap_or(&0));
        if !self.raw.data.is_null() {
            self.raw.data = self.raw.data.wrapping_byte_add(offset * dtype.size());
        }
        self.raw.rank = shape.len() as _;
        (self.raw.shape, self.raw.strides) = (padded(shape), padded(strides));
        self.bytes = span * dtype.size();
        Ok(self)
    }

    fn lower(&self, frame: &Frame, name: &str) -> Result<moekern_tensor> {
        match self.space {
            Some(space) if space != frame.space => Err(Error::invalid(format!(
                "{name} is in {space}, but must be in {}",
                frame.space
            ))),
            _ => Ok(self.raw),
        }
    }
}

/// Memory that calls read, borrowed for `'a`. The default is an absent tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensor<'a>(pub(crate) View, PhantomData<&'a [u8]>);

/// Memory that a call writes, borrowed for `'a`. The default is an absent tensor.
#[derive(Debug, Default)]
pub struct TensorMut<'a>(pub(crate) View, PhantomData<&'a mut [u8]>);

impl<'a> Tensor<'a> {
    /// A dense, row-major view of the first bytes of `memory`, whatever their type in Rust.
    pub fn new(memory: &'a (impl Memory + ?Sized), dtype: DType, shape: &[usize]) -> Result<Self> {
        let (data, bytes, space) = memory.region();
        let view = View::dense((data.cast_mut(), bytes, Some(space)), dtype, shape)?;
        Ok(Self(view, PhantomData))
    }

    /// A dense view of a `CUdeviceptr`, or on the CPU of an address.
    ///
    /// # Safety
    /// The whole shape must be memory of the context that it is used with. It must stay allocated
    /// while any call or layer may use it, and unchanged while one runs. A blocking call does not
    /// wait for other streams, so writes in those must be complete.
    pub unsafe fn from_raw(address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let view = View::dense((address as *mut u8, usize::MAX, None), dtype, shape)?;
        Ok(Self(view, PhantomData))
    }

    /// A shape with no memory: for size queries, and for what has been packed.
    pub fn shape_only(dtype: DType, shape: &[usize]) -> Result<Self> {
        // SAFETY: the library refuses NULL wherever it would use the memory.
        unsafe { Self::from_raw(0, dtype, shape) }
    }

    /// Another view within this one, `offset` elements in. Empty `strides` mean dense.
    pub fn view(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self(self.0.part(offset, shape, strides)?, PhantomData))
    }
}

impl<'a> TensorMut<'a> {
    /// As [`Tensor::new`].
    pub fn new(
        memory: &'a mut (impl Memory + ?Sized),
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let (data, bytes, space) = memory.region_mut();
        let view = View::dense((data, bytes, Some(space)), dtype, shape)?;
        Ok(Self(view, PhantomData))
    }

    /// A dense view of a `CUdeviceptr`, or on the CPU of an address.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw`], and nothing else may read it while a call writes it.
    pub unsafe fn from_raw(address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { Tensor::from_raw(address, dtype, shape) }?;
        Ok(Self(tensor.0, PhantomData))
    }

    /// As [`Tensor::view`].
    pub fn view(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self(self.0.part(offset, shape, strides)?, PhantomData))
    }

    /// Lends it to one call, so that it can be used again.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut(self.0, PhantomData)
    }

    pub fn as_tensor(&self) -> Tensor<'_> {
        Tensor(self.0, PhantomData)
    }
}

impl Lower<moekern_tensor> for Tensor<'_> {
    fn lower(&self, frame: &mut Frame, name: &str) -> Result<moekern_tensor> {
        self.0.lower(frame, name)
    }
}

impl Lower<moekern_tensor> for TensorMut<'_> {
    fn lower(&self, frame: &mut Frame, name: &str) -> Result<moekern_tensor> {
        self.0.lower(frame, name)
    }
}
