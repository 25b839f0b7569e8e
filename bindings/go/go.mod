module moekern

go 1.22
