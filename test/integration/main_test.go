// Package integration runs the controller's binary against a real apiserver,
// under the permissions of deploy/install.yaml. Each test has a cluster of its
// own, whose watcher checks the promises on every event.
package integration

import (
	"flag"
	"testing"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

var (
	binary tc.Binary
	commit = flag.String("commit", "", "test the controller of this commit, to see a new test fail")
)

func TestMain(m *testing.M) {
	// Most tests mostly wait.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	tc.Main(func(p *tc.Program) {
		tc.StartEtcd(p)
		if flag.Parse(); *commit == "" {
			binary = tc.Build(p)
		} else {
			binary = tc.BuildCommit(p, *commit)
		}
		if m.Run() != 0 {
			p.Error("the integration tests")
		}
	})
}
