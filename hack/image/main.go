// Command image writes an OCI archive that holds one static binary.
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	_ "crypto/sha256" // the digests' algorithm
	"errors"
	"flag"
	"log"
	"maps"
	"os"
	"path"
	"slices"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
)

func main() {
	binary := flag.String("binary", "", "the program, which becomes the entry point")
	name := flag.String("name", "", "the image's NAME:TAG")
	arch := flag.String("arch", "amd64", "the program's architecture")
	user := flag.String("user", "65532:65532", "the user that runs it")
	out := flag.String("o", "image.tar", "the archive to write")
	flag.Parse()
	if err := write(*binary, *name, *arch, *user, *out); err != nil {
		log.Fatal(err)
	}
}

// files is the content of a tar archive.
type files map[string][]byte

func (f files) blob(mediaType string, content []byte) oci.Descriptor {
	d := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(content), Size: int64(len(content))}
	f[blobPath(d)] = content
	return d
}

func blobPath(d oci.Descriptor) string {
	return path.Join(oci.ImageBlobsDir, "sha256", d.Digest.Encoded())
}

// pack has no times and a fixed order, so that one binary gives one digest.
func (f files) pack(mode int64) ([]byte, error) {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	for _, name := range slices.Sorted(maps.Keys(f)) {
		if err := w.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(f[name]))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(f[name]); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return packed.Bytes(), err
}

func write(binary, name, arch, user, out string) error {
	ref, err := reference.ParseDockerRef(name)
	tagged, hasTag := ref.(reference.Tagged)
	if err != nil || !hasTag {
		return errors.Join(errors.New("the image's name must be NAME:TAG"), err)
	}
	program, err := os.ReadFile(binary)
	if err != nil {
		return err
	}
	root, err := files{path.Base(binary): program}.pack(0o755)
	if err != nil {
		return err
	}
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, err = zipper.Write(root)
	if err := errors.Join(err, zipper.Close()); err != nil {
		return err
	}

	archive, platform := files{}, oci.Platform{OS: "linux", Architecture: arch}
	layer := archive.blob(oci.MediaTypeImageLayerGzip, zipped.Bytes())
	config := archive.blob(oci.MediaTypeImageConfig, patch.JSON(oci.Image{
		Platform: platform,
		Config:   oci.ImageConfig{User: user, Entrypoint: []string{"/" + path.Base(binary)}},
		RootFS:   oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(root)}},
	}))
	version := specs.Versioned{SchemaVersion: 2}
	manifest := archive.blob(oci.MediaTypeImageManifest, patch.JSON(oci.Manifest{
		Versioned: version, MediaType: oci.MediaTypeImageManifest, Config: config, Layers: []oci.Descriptor{layer},
	}))
	manifest.Platform, manifest.Annotations = &platform, map[string]string{oci.AnnotationRefName: tagged.Tag(), "io.containerd.image.name": ref.String()}
	archive[oci.ImageIndexFile] = patch.JSON(oci.Index{Versioned: version, MediaType: oci.MediaTypeImageIndex, Manifests: []oci.Descriptor{manifest}})
	archive[oci.ImageLayoutFile] = patch.JSON(oci.ImageLayout{Version: oci.ImageLayoutVersion})
	// This is what `docker load` reads.
	archive["manifest.json"] = patch.JSON([]patch.Object{{"Config": blobPath(config), "RepoTags": []string{reference.FamiliarString(ref)}, "Layers": []string{blobPath(layer)}}})
	packed, err := archive.pack(0o644)
	if err != nil {
		return err
	}
	return os.WriteFile(out, packed, 0o644)
}
