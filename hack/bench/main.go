// Command bench measures the controller's binary, at its default flags, beside
// the built-in DaemonSet controller with a plain untainter.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"sync"
	"time"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

var (
	nodes   = flag.Int("nodes", 1000, "nodes in each race against the baseline")
	fleet   = flag.Int("fleet", 5000, "nodes in the large fleet")
	only    = flag.String("only", "", "a regular expression that picks the work by name; the large fleet's is \"fleet\"")
	out     = flag.String("out", "dist", "the folder for bench.md and bench.svg")
	profile = flag.Bool("profile", false, "also write CPU profiles of the controller and of the control plane there")
)

type bench struct {
	*tc.Program
	binary tc.Binary
	races  []result
	checks []check
}

func main() {
	flag.Parse()
	tc.Main(func(p *tc.Program) {
		picked, err := regexp.Compile(*only)
		if err != nil {
			p.Fatalf("-only: %v", err)
		}
		if err := os.MkdirAll(*out, 0o755); err != nil {
			p.Fatal(err)
		}
		// The control plane shares this process, and should spend its time on requests.
		debug.SetGCPercent(200)
		b := &bench{Program: p, binary: tc.Build(p)}
		for _, r := range races {
			if picked.MatchString(r.name) {
				b.races = append(b.races, result{race: r, ours: b.run(r, true), baseline: b.run(r, false)})
			}
		}
		if picked.MatchString("fleet") {
			b.cluster(b.largeFleet)
		}
		table := fmt.Sprintf("%s, %s/%s, %d cores, %s\n\n%s", time.Now().Format(time.DateOnly), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(), b.table())
		fmt.Print("\n", table)
		b.write("bench.md", table)
		b.write("bench.svg", b.chart())
	})
}

func (b *bench) write(name, content string) {
	if err := os.WriteFile(filepath.Join(*out, name), []byte(content), 0o644); err != nil {
		b.Fatal(err)
	}
}

// cluster gives each piece of work a control plane of its own, etcd included.
func (b *bench) cluster(work func(*tc.Cluster)) {
	b.Scope(func() {
		tc.StartEtcd(b)
		work(tc.Start(b, tc.Options{Builtin: true}))
	})
	debug.FreeOSMemory()
}

// await shows progress until all is done.
func (b *bench) await(what string, progress func() (done, of int)) {
	began, shown := time.Now(), time.Now()
	tc.Within(b, 30*time.Minute, func() error {
		done, of := progress()
		if time.Since(shown) > 10*time.Second {
			fmt.Printf("  %s: %d of %d after %s\n", what, done, of, time.Since(began).Round(time.Second))
			shown = time.Now()
		}
		return tc.Want(done == of, "%s: %d of %d", what, done, of)
	})
}

// profiled records, if asked to, the control plane through some work, and the controller's first seconds.
func (b *bench) profiled(name string, controller *tc.Process, work func()) {
	if !*profile {
		work()
		return
	}
	name = regexp.MustCompile(`\W+`).ReplaceAllString(strings.TrimSuffix(name, ")"), "-")
	var plane bytes.Buffer
	var fetched sync.WaitGroup
	fetched.Go(func() {
		if controller == nil {
			return
		}
		ours, err := controller.Get("/debug/pprof/profile?seconds=8")
		if err != nil {
			b.Error(err)
		}
		b.write(name+".controller.pprof", ours)
	})
	if err := pprof.StartCPUProfile(&plane); err != nil {
		b.Fatal(err)
	}
	work()
	pprof.StopCPUProfile()
	fetched.Wait()
	b.write(name+".plane.pprof", plane.String())
}

// start runs the controller. The flags that differ from its defaults only keep it on loopback.
func (b *bench) start(c *tc.Cluster) *tc.Process {
	return c.Run(b.binary, "--leader-elect=true", "--builtin-controller=auto", fmt.Sprint("--profiling=", *profile)).WaitReady()
}
