package moekern_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	. "moekern"
)

// withoutLibrary repeats the test in a copy of this program that cannot find the library, and there
// calls test with the library's path.
func withoutLibrary(t *testing.T, test func(library string)) {
	const variable = "MOEKERN_TEST_HIDDEN_LIBRARY"
	if library := os.Getenv(variable); library != "" {
		if LibraryVersion() != 0 {
			t.Skip("the library is installed")
		}
		test(library)
		return
	}
	must(DescribeLibrary())
	library := regexp.MustCompile(`/.*libmoekern\.so.*`).Find(must(os.ReadFile("/proc/self/maps")))
	program := filepath.Join(t.TempDir(), "test")
	check(os.WriteFile(program, must(os.ReadFile(must(os.Executable()))), 0o700))
	child := exec.Command(program, "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "LD_LIBRARY_PATH=", variable+"="+string(library))
	if output, err := child.CombinedOutput(); bytes.Contains(output, []byte("--- SKIP")) {
		t.Skip("the library is installed")
	} else if err != nil || !bytes.Contains(output, []byte("--- PASS")) {
		t.Errorf("%v: %s", err, output)
	}
}

func TestAProgramStartsWithoutTheLibraryAndMayLoadItLater(t *testing.T) {
	withoutLibrary(t, func(library string) {
		_, err := NewContext(ContextOptions{})
		refused(t, err, StatusUnavailable, "libmoekern.so.0")
		if !strings.HasPrefix(err.Error(), "moekern: unavailable: cannot load") {
			t.Error(err)
		}
		_, err = DescribeLibrary()
		refused(t, err, StatusUnavailable, "libmoekern.so.0")
		refused(t, Rebalance(RebalanceArgs{}), StatusUnavailable, "libmoekern.so.0")
		refused(t, Load("/no/such/libmoekern.so"), StatusUnavailable, "/no/such")
		refused(t, Load("libc.so.6"), StatusUnavailable, "moekern_version")
		refused(t, Load(library+"\x00"), StatusInvalidArgument, "NUL")

		check(Load(library))
		refused(t, Load(library), StatusInvalidArgument, "in use already")
		matchesOracle(t, must(whole(t, cpu(t)).run(Stream{})))
	})
}

func TestGoroutinesFindTheLibraryThroughTheRpath(t *testing.T) {
	if !strings.Contains(os.Getenv("CGO_LDFLAGS"), "-rpath,$ORIGIN") {
		t.Skip("CGO_LDFLAGS has no -Wl,-rpath,$ORIGIN")
	}
	withoutLibrary(t, func(library string) {
		check(os.Symlink(library, filepath.Join(filepath.Dir(os.Args[0]), "libmoekern.so.0")))
		var group sync.WaitGroup
		for range 8 {
			group.Add(1)
			go func() {
				defer group.Done()
				equal(t, []int{LibraryVersion()}, []int{Version})
			}()
		}
		group.Wait()
	})
}
